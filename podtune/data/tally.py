"""Counts of everything that was passed over, cut or guessed while data was read."""

from enum import Enum, auto
from typing import Dict, NamedTuple, Optional


class Place(NamedTuple):
    """Where a record starts."""

    file: str
    number: int = 0  # From 1, or 0 for the whole file.
    unit: str = "line"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" if self.number else self.file


class Event(Enum):
    SPELT_NEWLINE = auto()
    OTHER_FILE = auto()
    EMPTY_FILE = auto()
    GUESSED_ENCODING = auto()
    TITLE_LINE = auto()
    REPEATED_HEADER = auto()
    EMPTY_ROW = auto()
    SPACED_CELL = auto()
    SHORT_ROW = auto()
    UNNAMED_CELL = auto()
    JOINED_LINES = auto()
    SKIPPED_ROW = auto()
    EMPTY_COLUMN = auto()
    NOTHING_TO_LEARN = auto()
    SPLIT_TOKEN = auto()
    CONTINUED_TEXT = auto()
    CUT_PROMPT = auto()
    CUT_SOURCE = auto()
    CUT_ANSWER = auto()


class Note(NamedTuple):
    times: int
    first: Place
    detail: str  # Of the first.


class Tally:
    def __init__(self, notes: Optional[Dict[Event, Note]] = None) -> None:
        self.notes = notes or {}

    def add(self, event: Event, place: Place, detail: str = "") -> None:
        times, first, detail = self.notes.get(event, (0, place, detail))
        self.notes[event] = Note(times + 1, first, detail)

    def __getitem__(self, event: Event) -> int:
        return self.notes[event].times if event in self.notes else 0
