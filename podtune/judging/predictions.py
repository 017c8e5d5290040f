"""`--predictions`: a file with each row's prompt, reference and answer, and its own columns."""

import glob
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any, Dict, List, Sequence, Set, Tuple

from podtune.atomic import DurableFolder
from podtune.data.columns import Number, folded
from podtune.data.files import DataFile
from podtune.errors import InputError, RunError
from podtune.judging.exam import Exam
from podtune.judging.spreadsheets import as_table
from podtune.sources import Records, Source, each_of

_OURS = ("prompt", "reference", "answer")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_SEPARATORS, ".jsonl")
_OUR_START = re.compile(
    r'\ufeff"prompt"(.)"reference"\1"answer"|\{"prompt": .*, "reference": .*, "answer": '
)
_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class PredictionsFile:
    def __init__(self, name: str) -> None:
        self._name, self._suffix = name, Path(name).suffix.lower()
        self._path = Path(os.path.realpath(name))

    def check(self, source: Source, inputs: Sequence[DataFile]) -> None:
        """Raise unless the file can be written, and nothing but earlier predictions is lost."""
        if self._suffix not in _SUFFIXES:
            raise self._refusal(f"must end in one of {', '.join(_SUFFIXES)}.")
        paths = () if isinstance(source, Records) else each_of(source)
        try:
            exists = self._path.exists()
            present = (file.path for file in inputs if paths and exists)
            if any(map(self._path.samefile, present)):
                raise self._refusal("is among the data, which it would replace. Give another name.")
            for path in filter(self._is_within, paths):
                raise self._refusal(f"would be read as part of {path} next time. Put it elsewhere.")
            if exists and not self._is_replaceable():
                raise self._refusal("exists, and holds no predictions. Give another name.")
            nearest = next(folder for folder in self._path.parents if folder.exists())
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise self._refusal(f"cannot be written: {error.strerror}.") from None

    def write(self, exam: Exam, answers: Sequence[str]) -> None:
        names, rows = _rows(exam, answers)
        if self._suffix in _SEPARATORS:
            cells = ([_as_cell(row.get(name)) for name in names] for row in rows)
            content = as_table([names, *cells], _SEPARATORS[self._suffix])
        else:
            lines = "".join(f"{_as_json(row)}\n" for row in rows)
            content = lines.encode(errors="backslashreplace")
        folder = DurableFolder(self._path.parent, hidden=f".predictions-{os.getpid()}.partial")
        try:
            folder.write(self._path.name, content)
        except OSError as error:
            raise RunError(f"Could not write {self._name}: {error.strerror or error}.") from error

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"--predictions {self._name} {reason}")

    def _is_within(self, path: str) -> bool:
        """Return whether a folder or a glob takes the file in."""
        if os.path.isdir(path):
            return Path(os.path.realpath(path)) in self._path.parents
        return glob.has_magic(path) and self._path.match(os.path.realpath(path))

    def _is_replaceable(self) -> bool:
        if not self._path.is_file():
            return False
        with self._path.open(encoding="utf-8", errors="replace") as file:
            line = file.readline()
        return not line or bool(_OUR_START.match(line))


def _rows(exam: Exam, answers: Sequence[str]) -> Tuple[List[str], List[Dict[str, Any]]]:
    """Return the names of all columns, and the rows. A column whose name is taken is renamed."""
    theirs = {name for entry in exam.entries if entry.row for name in entry.row.names}
    names: Dict[Tuple[str, int], str] = {}  # By a column's name, and how many before it have that.
    taken, rows = set(_OURS), []
    for index, reference, given in exam.entries:
        assert given is not None
        row = dict(zip(_OURS, (exam.prompts[index], reference, answers[index])))
        for at, (name, value) in enumerate(zip(given.names, given.values)):
            if folded(name) == "prompt" and value == row["prompt"]:
                continue
            column = (name, given.names[:at].count(name))
            if column not in names:
                names[column] = _unused(name, taken, theirs)
                taken.add(names[column])
            row[names[column]] = value
        rows.append(row)
    return [*_OURS, *names.values()], rows


def _unused(name: str, taken: Set[str], theirs: Set[str]) -> str:
    new = name
    while new in taken or folded(new) in _OURS or (new != name and new in theirs):
        new = f"input_{new}"
    return new


def _as_cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    """Unlike `json.dumps`, it keeps a number's spelling, and knows a `Row`'s objects."""
    if isinstance(value, Number) and _JSON_NUMBER.fullmatch(value):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, (dict, tuple)):
        pairs = (f"{_as_json(str(name))}: {_as_json(part)}" for name, part in dict(value).items())
        return f"{{{', '.join(pairs)}}}"
    return json.dumps(value, ensure_ascii=False)
