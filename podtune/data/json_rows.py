"""Read JSON Lines, arrays of objects and indented JSON, one record at a time."""

import json
import re
from itertools import islice
from typing import IO, Any, Iterator, Tuple

from podtune.data.columns import Number, Row
from podtune.data.encoding import TextFile
from podtune.data.files import RECORD_CHARACTERS, too_large
from podtune.data.layouts import Layouts
from podtune.data.shapes import as_rows, not_an_object, unwrapped
from podtune.data.tally import Place, Tally
from podtune.errors import InputError

_SHAPE = (
    'Write one object a line, as in {"prompt": "...", "completion": "..."}, or an array of them.'
)
_NOUN = "a JSON object"
_DEPTH = 100
_BLOCK = 2**18
_LONGEST_TOKEN = 16  # An error this near the buffer's end may come from its ending there.
_SPACE = re.compile("[ \t\n\ufeff\x1a\x1e]*")
_START = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"[^"\n]*"\s*:')
# Numbers stay as they were typed. NaN is how Python's libraries write a missing value.
_DECODER = json.JSONDecoder(
    object_pairs_hook=tuple,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: None if name == "NaN" else name,
    strict=False,
)


def looks_like_json(start: str) -> bool:
    return bool(_START.match(start))


def starts_with_record(text: TextFile, layouts: Layouts) -> bool:
    try:
        return any(
            layouts.fitting(row.names) for row in islice(read_json(text, layouts, Tally()), 1)
        )
    except InputError:
        return False


def read_json(text: TextFile, layouts: Layouts, tally: Tally) -> Iterator[Row]:
    with text.open() as stream:
        scanner = _Scanner(Place(text.name, 0, text.unit), stream)
        is_first = True
        while next_character := scanner.peek():
            if next_character == "[":
                yield from as_rows(scanner.items(), layouts, tally, _NOUN, _SHAPE)
            else:
                place, value = scanner.value()
                if scanner.peek() == ",":  # As in lines that were copied from an array.
                    scanner.advance(1)
                if isinstance(value, str):
                    raise not_an_object(place, value, _NOUN, _SHAPE)
                is_alone = is_first and not scanner.peek()
                inner = unwrapped(place, value, layouts) if is_alone else []
                yield from as_rows(inner or [(place, value)], layouts, tally, _NOUN, _SHAPE)
            is_first = False


class _Scanner:
    """Decodes values one by one from a buffer that holds little more than the current one."""

    def __init__(self, file: Place, stream: IO[str]) -> None:
        self._file, self._stream = file, stream
        self._buffer, self._at, self._line = "", 0, 1

    @property
    def _place(self) -> Place:
        return Place(self._file.file, self._line, self._file.unit)

    def peek(self) -> str:
        """Skip white space and return the next character, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._at)
            assert space
            self.advance(space.end() - self._at)
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def advance(self, count: int) -> None:
        self._line += self._buffer.count("\n", self._at, self._at + count)
        self._at += count

    def items(self) -> Iterator[Tuple[Place, Any]]:
        """Yield the items of the array that starts here."""
        self.advance(1)
        while self.peek() != "]":
            if not self.peek():
                raise self._invalid("the array is never closed", self._at)
            yield self.value()
            if self.peek() == ",":
                self.advance(1)
            elif self.peek() not in ("]", ""):
                raise self._invalid("expecting a comma", self._at)
        self.advance(1)

    def value(self) -> Tuple[Place, Any]:
        place = self._place
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
                break
            except RecursionError:
                raise _too_deep(place) from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._buffer) - _LONGEST_TOKEN or "Unterm" in error.msg
                if is_cut and len(self._buffer) - self._at > RECORD_CHARACTERS:
                    raise too_large(place, _SHAPE) from None
                if not (is_cut and self._read_more()):
                    raise self._invalid(
                        re.sub("( starting)? at$", "", error.msg), error.pos
                    ) from None
        openings = sum(self._buffer.count(bracket, self._at, end) for bracket in "[{")
        if openings > _DEPTH and _depth(value) > _DEPTH:
            raise _too_deep(place)
        self.advance(end - self._at)
        return place, value

    def _read_more(self) -> bool:
        kept = len(self._buffer) - self._at
        more = self._stream.read(min(max(kept, _BLOCK), RECORD_CHARACTERS + 1 - kept))
        if more:
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _invalid(self, problem: str, at: int) -> InputError:
        line = self._line + self._buffer.count("\n", self._at, at)
        near = " ".join(self._buffer[max(at - 20, 0) : at + 20].split())
        where = "" if line == self._line else f" on line {line}"
        return InputError(
            f"{self._place}: not valid JSON near `{near}`{where} "
            f"({problem[0].lower()}{problem[1:]}). {_SHAPE}"
        )


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, (list, tuple))]:
        depth += 1
        level = [item if isinstance(each, list) else item[1] for each in level for item in each]
    return depth


def _too_deep(place: Place) -> InputError:
    return InputError(
        f"{place}: a record is nested more than {_DEPTH} levels deep, which is the limit. {_SHAPE}"
    )
