"""Plain text, as rows with the one column `text`."""

from itertools import chain
from typing import Iterator, List

from podtune.data.decoding import TextFile
from podtune.data.limits import RECORD_CHARACTERS, too_large
from podtune.data.rows import Row
from podtune.data.tally import Event, Place, Tally

NAMES = ("text",)


def read_plain(text: TextFile, text_split: str, tally: Tally) -> Iterator[Row]:
    if text_split == "line":
        return _lines(text, tally)
    return _paragraphs(text) if text_split == "paragraph" else _whole(text)


def _lines(text: TextFile, tally: Tally) -> Iterator[Row]:
    for number, line in enumerate(text.lines(), start=1):
        if line.strip():
            yield Row(Place(text.name, number), NAMES, [line.rstrip("\n")])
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
            yield Row(place, NAMES, ["".join(lines).rstrip("\n")])
            lines, size = [], 0


def _whole(text: TextFile) -> Iterator[Row]:
    with text.open() as stream:
        content = stream.read(RECORD_CHARACTERS + 1)
    if len(content) > RECORD_CHARACTERS:
        raise too_large(text.name, "Give no format, or --text_split paragraph or line.")
    yield Row(Place(text.name), NAMES, [content])
