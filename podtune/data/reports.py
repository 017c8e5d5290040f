"""A tally in words."""

from typing import Iterator

from podtune.console import counted
from podtune.data.tally import Event, Note, Tally

_OMISSIONS = {
    Event.OTHER_FILE: ("file", "of another kind ({first})"),
    Event.EMPTY_FILE: ("empty file", "({first})"),
    Event.TITLE_LINE: ("line", "above a header"),
    Event.REPEATED_HEADER: ("repeated header", ""),
    Event.EMPTY_ROW: ("empty row", ""),
    Event.SKIPPED_ROW: ("row", "with {detail}"),
    Event.NOTHING_TO_LEARN: ("record", "with no token to learn ({first})"),
}
_WARNINGS = {
    Event.SPELT_NEWLINE: (
        "format",
        "{detail} holds a backslash and an n, which are kept as typed. For a line break, write "
        "$'...\\n' in a shell, or \"...\\n\" in YAML.",
    ),
    Event.GUESSED_ENCODING: (
        "file",
        "Guessed the encoding of {count} ({first}) as {detail}. If that is wrong, save as UTF-8.",
    ),
    Event.SPACED_CELL: (
        "row",
        "In {count} ({first}), a space follows the separator, as in the header. It is kept as part "
        "of the cell.",
    ),
    Event.SHORT_ROW: (
        "row",
        "There are fewer cells than columns in {count} ({first}), though none that is needed is "
        "missing. If a cell holds a line break, put it in double quotes.",
    ),
    Event.UNNAMED_CELL: (
        "row",
        "In {count} ({first}), a cell after the last named column is left out. If it is the rest "
        "of a cell that holds a separator, put that in double quotes.",
    ),
    Event.JOINED_LINES: (
        "row",
        "In {count} ({first}), a quoted cell holds both tabs and line breaks. If those lines are "
        "rows of their own, and the quotes are part of their text, save the file as CSV.",
    ),
    Event.EMPTY_COLUMN: (
        "record",
        "A cell is empty in {count} ({first}). --skip_rows '{detail}=' would leave such rows out.",
    ),
    Event.CUT_PROMPT: ("prompt", "The start of {count} was cut ({first}) {room}"),
    Event.CUT_SOURCE: ("prompt", "The end of {count} was cut ({first}) {room}"),
    Event.CUT_ANSWER: ("answer", "The end of {count} was cut ({first}) {room}"),
    Event.SPLIT_TOKEN: (
        "record",
        "In {count} ({first}), one token spans the prompt's end and the completion's start, so the "
        "prompt alone will look different to the model. Start completions with a space, and do "
        "not end prompts with one.",
    ),
}


def omissions(tally: Tally) -> str:
    """Such as "1 line above a header, 3 empty rows", or nothing."""
    return ", ".join(
        _filled(f"{{count}} {words}".strip(), noun, tally.notes[event])
        for event, (noun, words) in _OMISSIONS.items()
        if tally[event]
    )


def warnings(tally: Tally, room: str = "") -> Iterator[str]:
    """`room` ends each sentence about a cut."""
    for event, (noun, words) in _WARNINGS.items():
        if tally[event]:
            yield _filled(words, noun, tally.notes[event], room)


def _filled(words: str, noun: str, note: Note, room: str = "") -> str:
    first = f"{'first: ' if note.times > 1 else ''}{note.first}"
    return words.format(count=counted(note.times, noun), first=first, detail=note.detail, room=room)
