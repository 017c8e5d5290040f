"""Count what was skipped, cut or guessed while data was read, and put the counts into words."""

from enum import Enum
from typing import Dict, List, NamedTuple, Optional

from podtune.console import counted

_SKIP, _WARN, _COUNT = "skip", "warn", "count"


class Place(NamedTuple):
    """Where a record starts."""

    file: str
    number: int = 0  # From 1, or 0 for the whole file.
    unit: str = "line"

    def __str__(self) -> str:
        if self.number and self.unit.endswith("[]"):  # As Python picks a record, counting from 0.
            return f"{self.file}{self.unit[:-2]}[{self.number - 1}]"
        return f"{self.file}, {self.unit} {self.number}" if self.number else self.file


class Event(Enum):
    """Each has a way to be reported, the noun that is counted, and a message."""

    OTHER_FILE = _SKIP, "file", "{count} of another kind ({first})"
    EMPTY_FILE = _SKIP, "empty file", "{count} ({first})"
    TITLE_LINE = _SKIP, "line", "{count} above a header"
    REPEATED_HEADER = _SKIP, "repeated header", "{count}"
    EMPTY_ROW = _SKIP, "empty row", "{count}"
    SKIPPED_ROW = _SKIP, "row", "{count} with {detail}"
    NOT_SAMPLED = _SKIP, "record", "{count} that --max_examples leaves out"
    NOTHING_TO_LEARN = _SKIP, "record", "{count} with no token to learn ({first})"
    CONTINUED_TEXT = _COUNT, "text", ""
    CHAT = _COUNT, "chat", ""
    PREFERENCE = _COUNT, "pair", ""
    SPELT_NEWLINE = (
        _WARN,
        "format",
        "{detail} holds a backslash and an n, which are kept as typed. For a line break, write "
        "$'...\\n' in a shell, or \"...\\n\" in YAML.",
    )
    GUESSED_ENCODING = (
        _WARN,
        "file",
        "Guessed the encoding of {count} ({first}) as {detail}. If that is wrong, give --encoding, "
        "such as cp1252 for a Western file from Excel, or save as UTF-8.",
    )
    OTHER_SHEETS = (
        _WARN,
        "workbook",
        "In {count} ({first}), sheets without the wanted columns are left out: {detail}.",
    )
    YAML_TEXT = (
        _WARN,
        "file",
        "The YAML of {count} ({first}) is read as plain text, since it is no list of records with "
        "the wanted columns. If it has records, name their columns in --prompt_format and "
        "--completion_format.",
    )
    SPACED_CELL = (
        _WARN,
        "row",
        "In {count} ({first}), a space follows the separator, as in the header. It is kept as part "
        "of the cell.",
    )
    SHORT_ROW = (
        _WARN,
        "row",
        "There are fewer cells than columns in {count} ({first}), though none that is needed is "
        "missing. If a cell holds a line break, put it in double quotes.",
    )
    UNNAMED_CELL = (
        _WARN,
        "row",
        "In {count} ({first}), a cell after the last named column is left out. If it is the rest "
        "of a cell that holds a separator, put that in double quotes.",
    )
    JOINED_LINES = (
        _WARN,
        "row",
        "In {count} ({first}), a quoted cell holds both tabs and line breaks. If those lines are "
        "rows of their own, and the quotes are part of their text, save the file as CSV.",
    )
    EMPTY_COLUMN = (
        _WARN,
        "record",
        "A cell is empty in {count} ({first}). --skip_rows '{detail}=' would leave such rows out.",
    )
    SAME_ANSWERS = (
        _WARN,
        "pair",
        "Both answers have the same tokens in {count} ({first}), which teaches nothing.",
    )
    CUT_PROMPT = _WARN, "prompt", "The start of {count} was cut ({first}) {room}"
    CUT_SOURCE = _WARN, "prompt", "The end of {count} was cut ({first}) {room}"
    CUT_ANSWER = _WARN, "answer", "The end of {count} was cut ({first}) {room}"
    CUT_CHAT = _WARN, "chat", "The end of {count} was cut ({first}) {room}"
    SPLIT_TOKEN = (
        _WARN,
        "record",
        "In {count} ({first}), one token spans the prompt's end and the completion's start in "
        "running text, so the model must learn a spelling that it has rarely seen. Start "
        "completions with a space, and do not end prompts with one.",
    )
    UNKNOWN_TEXT = (
        _WARN,
        "record",
        "The tokenizer lacks characters of {count} ({first}), where {detail}. The model can "
        "neither read nor write those. Replace them, or choose another model.",
    )


class Note(NamedTuple):
    times: int
    first: Place
    detail: str  # Of the first occurrence.


class Tally:
    def __init__(self, notes: Optional[Dict[Event, Note]] = None) -> None:
        self.notes = notes or {}

    def add(self, event: Event, place: Place, detail: str = "") -> None:
        times, first, detail = self.notes.get(event, (0, place, detail))
        self.notes[event] = Note(times + 1, first, detail)

    def __getitem__(self, event: Event) -> int:
        return self.notes[event].times if event in self.notes else 0

    def omissions(self) -> str:
        """List what was skipped, as in "1 line above a header, 3 empty rows"."""
        return ", ".join(self._messages(_SKIP))

    def warnings(self, room: str = "") -> List[str]:
        """`room` ends each sentence about a cut."""
        return self._messages(_WARN, room)

    def _messages(self, wanted: str, room: str = "") -> List[str]:
        messages = []
        for event in Event:
            kind, noun, message = event.value
            if kind == wanted and event in self.notes:
                times, place, detail = self.notes[event]
                count, first = counted(times, noun), f"{'first: ' if times > 1 else ''}{place}"
                messages.append(message.format(count=count, first=first, detail=detail, room=room))
        return messages
