"""Read users' files into records. Nothing here imports PyTorch, so mistakes are found at once."""

import os
import re
import stat
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Iterable, Iterator, List, Mapping, NamedTuple, Optional, Sequence, Tuple

from podtune.console import warn
from podtune.data import tables
from podtune.data.arrow import read_columns
from podtune.data.columns import NO_FORMATS, Formats, Row
from podtune.data.encoding import TextFile
from podtune.data.files import (
    JSON_SUFFIXES,
    RECORD_CHARACTERS,
    SHEET_SUFFIXES,
    TABLE_SUFFIXES,
    TEXT_SUFFIXES,
    YAML_SUFFIXES,
    DataFile,
    Kind,
    find_files,
    too_large,
)
from podtune.data.json_rows import looks_like_json, read_json, starts_with_record
from podtune.data.layouts import (
    PLAIN_TEXT,
    SYSTEM_COLUMN,
    Layout,
    Layouts,
    for_examples,
    for_prompts,
)
from podtune.data.messages import Chat, as_turn, is_chat, parse_list, to_chat
from podtune.data.preferences import read_preference
from podtune.data.sheets import read_workbook
from podtune.data.splits import TESTING, TRAINING
from podtune.data.tally import Event, Place, Tally
from podtune.data.token_rules import TOKEN_RULE
from podtune.data.yaml_rows import holds_records, read_yaml
from podtune.errors import InputError
from podtune.sources import Records, Source

PAIR_CHARACTERS = 4_000_000  # A pair is tokenised in one piece, at over 100 bytes a character.
_CHECKED_RECORDS = 100
_CHECKED_FILES = 100
_PART_CHARACTERS = 2**16
_PLAIN_COLUMNS = ("text",)
_CELL_WITH_CHAT = re.compile(r'[,;\t\n]"\[.?\{\W+(role|from|content|value)\b')


class DataOptions(NamedTuple):
    """The flags that decide how files become examples."""

    prompt_format: Optional[str] = None
    completion_format: Optional[str] = None
    skip_rows: Tuple[str, ...] = ()
    text_split: str = "file"
    append_eos: bool = True
    encoding: Optional[str] = None

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> "DataOptions":
        """Pick these options out of a command's flags, by name."""
        return cls(*(flags[name] for name in cls._fields))

    @property
    def formats(self) -> Formats:
        return Formats(self.prompt_format, self.completion_format, self.skip_rows)


class Record(NamedTuple):
    """Text to learn, and the prompt that it answers if it is not plain text. Or else a chat."""

    prompt: Optional[str]
    completion: str
    place: Place = Place("")
    continues: bool = False  # A long text comes in parts, and this is not its last.
    chat: Optional[Chat] = None  # Then there is no prompt, and the completion is empty.
    rejected: Optional["Record"] = None  # The same with a worse answer, in preference data.
    row: Optional[Row] = None  # What it was built from, if the reader keeps that.


class Prompt(NamedTuple):
    text: Any  # A string, or a chat's messages as a list. Both survive JSON.
    place: str = ""  # The file and the line, if it came from one.


class Reader:
    """Reads files of any format into records, and counts in `tally` whatever it skips."""

    def __init__(
        self,
        layouts: Layouts,
        options: DataOptions,
        rule: int = TOKEN_RULE,
        *,
        for_prompts: bool = False,
        keeps_rows: bool = False,
    ):
        self.tally, self._rule, self._keeps_rows = Tally(), rule, keeps_rows
        self._layouts, self._options, self._for_prompts = layouts, options, for_prompts

    def read(self, file: DataFile) -> Iterator[Record]:
        kind = file.kind()
        if kind is Kind.WORKBOOK:
            return self._records(read_workbook(file, self._layouts, self.tally), are_cells=True)
        if kind is not Kind.TEXT:
            wanted = None if self._keeps_rows else self._layouts
            return self._records(read_columns(file, kind, wanted, self._rule))
        text = TextFile(file, self.tally, self._options.encoding)
        start = next((block for block in _blocks(text) if block.strip()), "")
        if not start:
            self.tally.add(Event.EMPTY_FILE, Place(file.name))
            return iter(())
        if self._is_json(text, file.suffix, start):
            return self._records(read_json(text, self._layouts, self.tally))
        fitting = self._layouts.fitting(_PLAIN_COLUMNS)
        if file.suffix in YAML_SUFFIXES and self._rule > 1:
            if not fitting or holds_records(text, start, self._layouts):
                return self._records(read_yaml(text, self._layouts, self.tally))
            self.tally.add(Event.YAML_TEXT, Place(file.name))
        is_table = file.suffix in TABLE_SUFFIXES + SHEET_SUFFIXES or not fitting
        candidates = tables.headers_in(text, is_sure=is_table)
        header = tables.choose_header(candidates, self._layouts, is_sure=is_table)
        if not header and file.suffix not in TEXT_SUFFIXES and _CELL_WITH_CHAT.search(start):
            header = tables.choose_header(candidates, self._layouts, is_sure=True)
        if header:
            rows = tables.read_table(text, header, self._layouts, self.tally)
            return self._records(rows, are_cells=True)
        if is_table:
            error = tables.missing_header(Place(file.name), candidates, self._layouts)
            hint = " Plain text has the one column {text}." * (file.suffix in TEXT_SUFFIXES)
            raise InputError(f"{error}{hint}")
        if self._options.text_split == "line":
            return self._records(_lines(text, self.tally))
        if self._options.text_split == "paragraph":
            return self._records(_paragraphs(text))
        return _parts(text) if fitting[0] == PLAIN_TEXT else self._records(_whole(text))

    def _is_json(self, text: TextFile, suffix: str, start: str) -> bool:
        if suffix in JSON_SUFFIXES or not looks_like_json(start):
            return suffix in JSON_SUFFIXES
        if suffix not in TEXT_SUFFIXES:
            return True
        # A text, and above all a prompt, may well be JSON itself.
        return not self._for_prompts and starts_with_record(text, self._layouts.without_chats)

    def _records(self, rows: Iterator[Row], are_cells: bool = False) -> Iterator[Record]:
        if not self._keeps_rows:
            return self._build(rows, are_cells)
        return (each._replace(row=row) for row in rows for each in self._build([row], are_cells))

    def _build(self, rows: Iterable[Row], are_cells: bool) -> Iterator[Record]:
        """If the values `are_cells` of a table, a list can only be spelt as text."""
        for row in rows:
            layout = self._layouts.choose(row)
            if any(skip.applies(row) for skip in layout.skips):
                reason = " or ".join(map("=".join, layout.skips))
                self.tally.add(Event.SKIPPED_ROW, row.place, reason)
                continue
            empty = [column for column in layout.columns if row.get(column) in ("", None)]
            if len(empty) == len(layout.columns):
                self.tally.add(Event.EMPTY_ROW, row.place)
                continue
            if layout.rejected:
                yield _preference(row, layout, are_cells)
                continue
            chat = self._chat(row, layout, are_cells)
            if chat:
                yield _within_limits(Record(None, "", row.place, chat=chat))
                continue
            if empty:
                self.tally.add(Event.EMPTY_COLUMN, row.place, empty[0])
            prompt = layout.prompt.fill(row) if layout.prompt else None
            yield _within_limits(Record(prompt, layout.completion.fill(row), row.place))

    def _chat(self, row: Row, layout: Layout, are_cells: bool) -> Optional[Chat]:
        """Return the chat, if the layout's formats are bare columns and these hold messages."""
        names = [each.only_column for each in (layout.prompt, layout.completion) if each]
        sides = [row.get(name) for name in names if name]
        if len(sides) < len(names):
            return None
        if layout.is_chat or (are_cells and layout.is_usual_pair and self._rule > 1):
            parsed = list(map(parse_list, sides))
            sides = parsed if all(map(is_chat, parsed)) else sides
        if not (layout.is_chat or any(map(is_chat, sides))):
            return None
        context, value = sides if layout.prompt else (None, sides[0])
        if layout.prompt:
            context, value = as_turn("user", context), as_turn("assistant", value or [])
        chat = to_chat(value, row.place, needs_answer=not self._for_prompts, context=context)
        system = row.get(SYSTEM_COLUMN) if layout.is_chat else None
        if system and chat.messages[0]["role"] != "system":
            context = [{"role": "system", "content": system}]
            return to_chat(value, row.place, needs_answer=not self._for_prompts, context=context)
        return chat


def _preference(row: Row, layout: Layout, are_cells: bool) -> Record:
    sides = read_preference(row, layout, are_cells)
    chosen, rejected = (
        _within_limits(Record(prompt, answer, row.place, chat=chat))
        for prompt, answer, chat in sides
    )
    return chosen._replace(rejected=rejected)


def reader_for(
    options: DataOptions, recorded: Formats = NO_FORMATS, rule: int = TOKEN_RULE
) -> Reader:
    """`recorded` has a model's own formats, which apply to the files that have their columns."""
    return Reader(for_examples(options.formats, recorded), options, rule)


def check_data(
    path: Source, options: DataOptions, splits: Sequence[str] = TRAINING, rule: int = TOKEN_RULE
) -> List[Record]:
    """Check that the files exist and start well, and return the first records."""
    reader, files = reader_for(options, rule=rule), find_files(path, splits=splits, rule=rule)
    records: List[Record] = []
    for file in files[:_CHECKED_FILES]:
        records += islice(reader.read(file), max(_CHECKED_RECORDS - len(records), 1))
    if not records and len(files) <= _CHECKED_FILES:
        raise no_records(path, reader.tally)
    return records[:_CHECKED_RECORDS]


def read_prompts(
    path: Source,
    prompt_format: Optional[str] = None,
    recorded_format: Optional[str] = None,
    encoding: Optional[str] = None,
) -> List[Prompt]:
    """Read prompts from a named pipe, or from files of any format. Plain text has one a line."""
    reader = _prompt_reader(prompt_format, recorded_format, encoding)
    files = _read_pipe(str(path)) or find_files(path, reader.tally, TESTING)
    prompts = _prompts(reader, files, may_skip=not isinstance(path, Records))
    if not prompts:
        raise no_records(path, reader.tally)
    return prompts


def read_piped_prompts(
    content: bytes,
    prompt_format: Optional[str] = None,
    recorded_format: Optional[str] = None,
    encoding: Optional[str] = None,
) -> List[Prompt]:
    """Read prompts from the content of standard input, which may hold none."""
    reader = _prompt_reader(prompt_format, recorded_format, encoding)
    return _prompts(reader, [DataFile("standard input", content)])


def no_records(path: Source, tally: Tally) -> InputError:
    if set(tally.notes) <= {Event.EMPTY_FILE, Event.EMPTY_ROW}:
        return InputError(f"{path} is empty: it holds no records.")
    problem = "has nothing to learn from" if tally[Event.NOTHING_TO_LEARN] else "has no records"
    return InputError(f"{path} {problem}. Skipped {tally.omissions()}.")


def _prompt_reader(
    given: Optional[str], recorded: Optional[str], encoding: Optional[str]
) -> Reader:
    options = DataOptions(text_split="line", encoding=encoding)
    return Reader(for_prompts(given, recorded), options, for_prompts=True)


def _prompts(reader: Reader, files: Sequence[DataFile], may_skip: bool = True) -> List[Prompt]:
    prompts = [
        Prompt(list(record.chat.messages) if record.chat else record.completion, str(record.place))
        for file in files
        for record in reader.read(file)
    ]
    if not may_skip and (empty := reader.tally.notes.get(Event.EMPTY_ROW)):
        raise InputError(f"{empty.first} has no prompt, so results would not match rows. Drop it.")
    if prompts and reader.tally.omissions():
        warn(f"Skipped {reader.tally.omissions()}.")
    for warning in reader.tally.warnings():
        warn(warning)
    return prompts


def _read_pipe(path: str) -> List[DataFile]:
    with suppress(OSError):
        if stat.S_ISFIFO(os.stat(path).st_mode):
            with open(path, "rb") as pipe:
                return [DataFile(path, pipe.read())]
    return []


def _blocks(text: TextFile) -> Iterator[str]:
    with text.open() as stream:
        yield from iter(lambda: stream.read(_PART_CHARACTERS), "")


def _parts(text: TextFile) -> Iterator[Record]:
    """Stream a whole file as one record, which may then be of any size."""
    blocks = chain(_blocks(text), [""])
    part = next(blocks)
    for following in blocks:
        yield Record(None, part, Place(text.name), continues=bool(following))
        part = following


def _whole(text: TextFile) -> Iterator[Row]:
    with text.open() as stream:
        content = stream.read(RECORD_CHARACTERS + 1)
    if len(content) > RECORD_CHARACTERS:
        raise too_large(text.name, "Give no format, or --text_split paragraph or line.")
    yield Row(Place(text.name), _PLAIN_COLUMNS, [content])


def _lines(text: TextFile, tally: Tally) -> Iterator[Row]:
    for number, line in enumerate(text.lines(), start=1):
        if line.strip():
            yield Row(Place(text.name, number), _PLAIN_COLUMNS, [line.rstrip("\n")])
        else:
            tally.add(Event.EMPTY_ROW, Place(text.name, number))


def _paragraphs(text: TextFile) -> Iterator[Row]:
    lines: List[str] = []
    size = 0
    for number, line in enumerate(chain(text.lines(), [""]), start=1):
        place = Place(text.name, number - len(lines))
        if line.strip():
            lines.append(line)
            size += len(line)
            if size > RECORD_CHARACTERS:
                raise too_large(place, "Give --text_split file or line.")
        elif lines:
            yield Row(place, _PLAIN_COLUMNS, ["".join(lines).rstrip("\n")])
            lines, size = [], 0


def _within_limits(record: Record) -> Record:
    size = len(record.prompt or "") + len(record.completion)
    if record.chat:
        size = sum(len(message["content"]) for message in record.chat.messages)
    if size > RECORD_CHARACTERS:
        raise too_large(record.place, "Split it into several.")
    if (record.chat or record.prompt is not None) and size > PAIR_CHARACTERS:
        parts = "messages" if record.chat else "prompt and completion"
        raise InputError(
            f"{record.place}: the {parts} have {size:,} characters, and the limit "
            f"is {PAIR_CHARACTERS:,}. Shorten them: no row can hold so many."
        )
    return record
