"""From a user's files to records. Nothing here needs PyTorch, so mistakes are found at once."""

import os
import stat
from contextlib import suppress
from itertools import islice
from typing import Iterator, List, NamedTuple, Optional, Sequence

from podtune.console import warn
from podtune.data import layouts, plain, tables
from podtune.data.decoding import TextFile
from podtune.data.files import JSON_SUFFIXES, TABLE_SUFFIXES, TEXT_SUFFIXES, DataFile, find_files
from podtune.data.formats import Formats
from podtune.data.json_rows import looks_like_json, read_json, starts_with_record
from podtune.data.limits import PAIR_CHARACTERS, RECORD_CHARACTERS, too_large
from podtune.data.parquet import read_parquet
from podtune.data.reports import omissions, warnings
from podtune.data.rows import Row
from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError
from podtune.settings import DataSettings

_CHECKED_RECORDS = 100
_CHECKED_FILES = 100
_PART_CHARACTERS = 2**16


class Record(NamedTuple):
    """Text to learn, and the prompt that it answers if it is not plain text."""

    prompt: Optional[str]
    completion: str
    place: Place = Place("")
    continues: bool = False  # A whole file of plain text comes in parts, and this is not its last.


class Prompt(NamedTuple):
    text: str
    place: str = ""  # The file and the line, if it came from one.


class Reader:
    """Reads files into records, and counts in `tally` whatever it passes over."""

    def __init__(self, wanted: layouts.Layouts, text_split: str, *, for_prompts: bool = False):
        self.tally = Tally()
        self._layouts = wanted
        self._text_split = text_split
        self._for_prompts = for_prompts

    def read(self, file: DataFile) -> Iterator[Record]:
        if file.is_parquet():
            return self._records(read_parquet(file, self._layouts))
        text = TextFile(file, self.tally)
        start = _start(text)
        if not start:
            self.tally.add(Event.EMPTY_FILE, Place(file.name))
            return iter(())
        if self._is_json(text, file.suffix, start):
            return self._records(read_json(text, self._layouts, self.tally))
        fitting = self._layouts.fitting(plain.NAMES)
        is_table = file.suffix in TABLE_SUFFIXES or not fitting
        header = tables.find_header(text, self._layouts, is_sure=is_table)
        if header:
            return self._records(tables.read_table(text, header, self._layouts, self.tally))
        if is_table:
            error = tables.missing_header(text, self._layouts)
            hint = " Plain text has the one column {text}." * (file.suffix in TEXT_SUFFIXES)
            raise InputError(f"{error}{hint}")
        if self._text_split == "file" and fitting[0] == layouts.PLAIN_TEXT:
            return _parts(text)
        return self._records(plain.read_plain(text, self._text_split, self.tally))

    def _is_json(self, text: TextFile, suffix: str, start: str) -> bool:
        if suffix in JSON_SUFFIXES or not looks_like_json(start):
            return suffix in JSON_SUFFIXES
        if suffix not in TEXT_SUFFIXES:
            return True
        # A text, and above all a prompt, may well be JSON itself.
        return not self._for_prompts and starts_with_record(text, self._layouts)

    def _records(self, rows: Iterator[Row]) -> Iterator[Record]:
        for row in rows:
            layout = self._layouts.choose(row)
            if any(skip.applies(row) for skip in layout.skips):
                self.tally.add(
                    Event.SKIPPED_ROW, row.place, " or ".join(map("=".join, layout.skips))
                )
                continue
            empty = [column for column in layout.columns if row.get(column) in ("", None)]
            if len(empty) == len(layout.columns):
                self.tally.add(Event.EMPTY_ROW, row.place)
                continue
            if empty:
                self.tally.add(Event.EMPTY_COLUMN, row.place, empty[0])
            prompt = layout.prompt.fill(row) if layout.prompt else None
            yield _checked(Record(prompt, layout.completion.fill(row), row.place))


def formats_of(settings: DataSettings) -> Formats:
    return Formats(settings.prompt_format, settings.completion_format, settings.skip_rows)


def reader_for(settings: DataSettings, recorded: Optional[Formats] = None) -> Reader:
    """`recorded` has a model's own formats, which apply to the files that have their columns."""
    wanted = layouts.for_examples(formats_of(settings), recorded or Formats())
    return Reader(wanted, settings.text_split)


def check_data(
    settings: DataSettings, path: str, recorded: Optional[Formats] = None
) -> List[Record]:
    """Makes sure that the files exist and start well, and returns the first records."""
    reader = reader_for(settings, recorded)
    files = find_files(path)
    records: List[Record] = []
    for file in files[:_CHECKED_FILES]:
        records += islice(reader.read(file), max(_CHECKED_RECORDS - len(records), 1))
    if not records and len(files) <= _CHECKED_FILES:
        raise no_records(path, reader.tally)
    return records[:_CHECKED_RECORDS]


def read_prompts(
    path: str, prompt_format: Optional[str] = None, recorded_format: Optional[str] = None
) -> List[Prompt]:
    """The prompts of files in any format. Plain text has one a line."""
    reader = _prompt_reader(prompt_format, recorded_format)
    prompts = _prompts(reader, _piped(path) or find_files(path, reader.tally))
    if not prompts:
        raise no_records(path, reader.tally)
    return prompts


def read_piped_prompts(
    content: bytes, prompt_format: Optional[str] = None, recorded_format: Optional[str] = None
) -> List[Prompt]:
    """Those of standard input, of which there may be none."""
    reader = _prompt_reader(prompt_format, recorded_format)
    return _prompts(reader, [DataFile("standard input", content)])


def no_records(path: str, tally: Tally) -> InputError:
    if set(tally.notes) <= {Event.EMPTY_FILE, Event.EMPTY_ROW}:
        return InputError(f"{path} is empty: it holds no records.")
    problem = "has nothing to learn from" if tally[Event.NOTHING_TO_LEARN] else "has no records"
    return InputError(f"{path} {problem}. Skipped {omissions(tally)}.")


def _prompt_reader(prompt_format: Optional[str], recorded_format: Optional[str]) -> Reader:
    return Reader(layouts.for_prompts(prompt_format, recorded_format), "line", for_prompts=True)


def _prompts(reader: Reader, files: Sequence[DataFile]) -> List[Prompt]:
    prompts = [Prompt(r.completion, str(r.place)) for file in files for r in reader.read(file)]
    if prompts and omissions(reader.tally):
        warn(f"Skipped {omissions(reader.tally)}.")
    for warning in warnings(reader.tally):
        warn(warning)
    return prompts


def _piped(path: str) -> List[DataFile]:
    with suppress(OSError):
        if stat.S_ISFIFO(os.stat(path).st_mode):
            with open(path, "rb") as pipe:
                return [DataFile(path, pipe.read())]
    return []


def _start(text: TextFile) -> str:
    """The first text that is not white space."""
    with text.open() as stream:
        while block := stream.read(_PART_CHARACTERS):
            if block.strip():
                return block
    return ""


def _parts(text: TextFile) -> Iterator[Record]:
    with text.open() as stream:
        part = stream.read(_PART_CHARACTERS)
        while part:
            following = stream.read(_PART_CHARACTERS)
            yield Record(None, part, Place(text.name), continues=bool(following))
            part = following


def _checked(record: Record) -> Record:
    size = len(record.prompt or "") + len(record.completion)
    if size > RECORD_CHARACTERS:
        raise too_large(record.place, "Split it into several.")
    if record.prompt is not None and size > PAIR_CHARACTERS:
        raise InputError(
            f"{record.place}: the prompt and completion have {size:,} characters, and the limit "
            f"is {PAIR_CHARACTERS:,}. Shorten them: no row can hold so many."
        )
    return record
