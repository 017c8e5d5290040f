"""Find the files that a source names, and read their bytes."""

import glob
import gzip
import hashlib
import io
import json
import os
import re
import zlib
from contextlib import contextmanager
from enum import Enum
from pathlib import Path
from typing import IO, Iterator, List, Optional, Sequence, Set, Tuple, cast

from podtune.console import printable, stderr, warn
from podtune.data.hub import HubSplit
from podtune.data.splits import TRAINING, choose_split
from podtune.data.tally import Event, Place, Tally
from podtune.data.token_rules import TOKEN_RULE
from podtune.errors import InputError
from podtune.sources import Records, Source, each_of

RUN_MARK = ".podtune-run"  # Marks a folder as a run's, whose files are never data.
# A larger record is refused before it can fill the memory. Plain text that is streamed is exempt.
RECORD_CHARACTERS = 32_000_000
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_SUFFIXES = (".txt", ".text", ".md")
SHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
YAML_SUFFIXES = (".yaml", ".yml")
_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", *TEXT_SUFFIXES)
# A folder gives these only if it has no others: beside those, they are originals or settings.
_LAST_SUFFIXES = (*SHEET_SUFFIXES, *YAML_SUFFIXES, ".arrow", ".feather")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?)(\.|$)|dataset_dict\.json$", re.IGNORECASE
)
_SAVED_STATE = "state.json"  # Where `datasets.save_to_disk` lists a data set's files.
_GZIP = b"\x1f\x8b"
EXPORT_ADVICE = "Save it as CSV, JSON Lines, Parquet or plain text."
_UNPACK = "Unpack it, or compress it with gzip."
_UNSUPPORTED = {
    rb"%PDF-": f"a PDF. {EXPORT_ADVICE}",
    rb"\{\\rtf": f"rich text. {EXPORT_ADVICE}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard. {_UNPACK}",
    rb"\xfd7zXZ": f"compressed with xz. {_UNPACK}",
    rb"BZh\d1AY": f"compressed with bzip2. {_UNPACK}",
    rb"(?s:.{257})ustar[\0 ]": "a tar archive. Unpack it, and give the folder.",
    rb"version https://git-lfs": "only a Git LFS pointer. Fetch the data with `git lfs pull`.",
}


class Kind(Enum):
    TEXT = "text"
    PARQUET = "Parquet"
    ARROW = "Arrow"
    WORKBOOK = "a spreadsheet"


_SIGNATURES = {
    Kind.WORKBOOK: (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"),
    Kind.ARROW: (b"ARROW1", b"\xff\xff\xff\xff"),
    Kind.PARQUET: (b"PAR1\x15",),
}


class DataFile:
    """A file that can be read several times over. A pipe's `content` is held in memory."""

    unit = "line"  # What messages call a line of its JSON.

    def __init__(self, name: str, content: Optional[bytes] = None, path: str = "") -> None:
        """`path` is where it lies, if messages know it by another `name`."""
        self.name, self.path = name, path or name
        self._content = content
        self._stored: Optional[IO[bytes]] = None

    @property
    def suffix(self) -> str:
        name = Path(self.name.lower())
        return Path(name.stem).suffix if name.suffix == ".gz" else name.suffix

    @property
    def size(self) -> int:
        return os.path.getsize(self.path) if self._content is None else len(self._content)

    @property
    def stamp(self) -> Tuple[int, int]:
        """It changes when the file does."""
        return self.size, os.stat(self.path).st_mtime_ns if self._content is None else 0

    @property
    def position(self) -> int:
        """How many of the file's bytes the latest reader has consumed."""
        return self.size if self._stored is None or self._stored.closed else self._stored.tell()

    @contextmanager
    def open(self, unpack: bool = True) -> Iterator[IO[bytes]]:
        try:
            content = self._content
            with open(self.path, "rb") if content is None else io.BytesIO(content) as stored:
                self._stored = stored
                is_packed = unpack and stored.read(2) == _GZIP
                stored.seek(0)
                yield cast(IO[bytes], gzip.GzipFile(fileobj=stored)) if is_packed else stored
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(
                f"{self.name} is a damaged gzip file: {error}. Copy it again."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read {self.name}: {error.strerror or error}.") from None

    def kind(self) -> Kind:
        """Tell the kind by the first bytes. Raise if it is one that cannot be read."""
        with self.open() as stream:
            start = stream.read(512)
        for kind, signatures in _SIGNATURES.items():
            if start.startswith(signatures):
                return kind
        for signature, what in _UNSUPPORTED.items():
            if re.match(signature, start):
                raise InputError(f"{self.name} is {what}")
        return Kind.PARQUET if self.suffix == ".parquet" and start else Kind.TEXT

    def digest(self) -> str:
        total = hashlib.sha256()
        with self.open(unpack=False) as stream:
            while block := stream.read(2**16):
                total.update(block)
        return total.hexdigest()


class _RecordsFile(DataFile):
    suffix = ".jsonl"

    def __init__(self, records: Records) -> None:
        super().__init__(records.keyword, records.content)
        self.unit = f"{records.indexer}[]"


def find_files(
    source: Source,
    tally: Optional[Tally] = None,
    splits: Sequence[str] = TRAINING,
    rule: int = TOKEN_RULE,
) -> List[DataFile]:
    """Return the files of each path in turn: those of a folder or a glob are sorted.

    A folder with splits gives the first of `splits` that it has. With a `tally`, whatever is left
    out is reported.
    """
    if isinstance(source, Records):
        return [_RecordsFile(source)]
    files: List[DataFile] = []
    for path in each_of(source):
        split = hub_split(path)
        files += _download(split, tally) if split else _local_files(path, tally, splits, rule)
    return files


def hub_split(path: str) -> Optional[HubSplit]:
    """Return the split on the Hub that a path names, unless it is or looks like a file's."""
    is_local = os.path.lexists(path) or _is_data(path, _SUFFIXES + _LAST_SUFFIXES)
    return None if is_local else HubSplit.parse(path)


def _download(split: HubSplit, tally: Optional[Tally]) -> List[DataFile]:
    commit, files, failure = split.download(_format_of)
    if failure and tally is not None:
        warn(f"Reading {split} from the cache, at commit {commit[:7]}, since {failure}.")
    return [DataFile(name, path=path) for name, path in files]


def _format_of(path: str) -> Optional[str]:
    """Return a repository's file's suffix, or None unless it is data."""
    is_data = _is_data(path, _SUFFIXES + _LAST_SUFFIXES) and os.path.basename(path) != "config.json"
    is_shown = not any(map(_is_hidden, path.split("/")))
    return DataFile(path).suffix if is_data and is_shown else None


def _missing(path: str) -> InputError:
    problem = "No file matches" if glob.has_magic(path) else "There is no file or folder"
    hint = ""
    if not (Path(path).suffix[1:].isalpha() or os.path.isdir(path.partition("/")[0] or "/")):
        if "/" in path and HubSplit.parse(f"{path}:train"):
            hint = f" For a data set on the Hub, add its split, as in {path}:train."
        elif len(path.split()) > 2:
            hint = ' In Python, give a text as a record: {"text": ...}.'
    return InputError(f"{problem} {path}. Check the path.{hint}")


def _local_files(
    path: str, tally: Optional[Tally], splits: Sequence[str], rule: int
) -> List[DataFile]:
    matches = [path] if os.path.lexists(path) else glob.glob(path, recursive=True)
    if not matches:
        raise _missing(path)
    if "**" in path and matches != [path]:  # It has matched what the folders hold, too.
        matches = [match for match in matches if not os.path.isdir(match)] or matches
    matches = [match for match in matches if not _is_in_run(match)] or matches
    names = {match for match in matches if not os.path.isdir(match)}
    others: Set[str] = set()
    for folder in sorted(set(matches) - names):
        for name, is_data in _walk(folder):
            (names if is_data else others).add(name)
    names = names or {name for name in others if _is_data(name, _LAST_SUFFIXES)}
    if not names:
        raise InputError(
            f"{path} holds no data file. Their names end in "
            f"{', '.join(_SUFFIXES + _LAST_SUFFIXES)}, with or without .gz. For other names, "
            f"give a pattern such as '{os.path.join(path, '*')}'."
        )
    chosen: Sequence[str] = sorted(names)
    note = ""
    if os.path.isdir(path) and rule > 1:
        texts = [name for name in names if DataFile(name).suffix in TEXT_SUFFIXES]
        chosen, note = choose_split(path, chosen, texts, splits)
    if tally is not None:
        for name in sorted(others - names):
            tally.add(Event.OTHER_FILE, Place(name))
        if note:
            stderr.print(printable(note))
    for name in chosen:
        if not os.path.isfile(name):
            what = "a pipe or a device" if os.path.exists(name) else "a broken link"
            raise InputError(f"{name} is {what}. Give a file, which can be read more than once.")
    return [DataFile(name) for name in chosen]


def _walk(folder: str) -> Iterator[Tuple[str, bool]]:
    """Yield each file, and whether it is data."""

    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = os.path.realpath(parent)
        is_run = RUN_MARK in names and parent != folder
        is_new = real not in seen and not is_run  # Links may form a loop.
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not _is_hidden(name))
        if is_new and (shards := _saved_shards(parent, names)):
            yield from ((shard, True) for shard in shards)
            continue
        for name in (name for name in names if is_new and not _is_hidden(name)):
            yield os.path.join(parent, name), _is_data(name, _SUFFIXES)


def _is_data(path: str, suffixes: Sequence[str]) -> bool:
    return DataFile(path).suffix in suffixes and not _NOT_DATA.match(os.path.basename(path))


def _saved_shards(folder: str, names: List[str]) -> List[str]:
    """Return the files of a folder from `save_to_disk`, without the caches that lie among them."""
    if not {_SAVED_STATE, "dataset_info.json"} <= set(names):
        return []
    state = os.path.join(folder, _SAVED_STATE)
    try:
        shards = [
            entry["filename"] for entry in json.loads(Path(state).read_bytes())["_data_files"]
        ]
        missing = [shard for shard in shards if shard not in names]
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(f"{state} does not list the data set's files. Save it again.") from None
    if missing or not shards:
        problem = f"lacks {missing[0]}. Copy it again" if missing else "is an empty data set"
        raise InputError(f"{folder} {problem}.")
    return [os.path.join(folder, shard) for shard in shards]


def _is_in_run(path: str) -> bool:
    return any(os.path.exists(folder / RUN_MARK) for folder in (Path(path), *Path(path).parents))


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$", "__MACOSX"))


def too_large(place: object, advice: str) -> InputError:
    return InputError(
        f"{place}: a record has more than {RECORD_CHARACTERS:,} characters, which is the limit. "
        + advice
    )
