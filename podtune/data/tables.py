"""Read CSV and TSV. The header is the first line with the wanted columns, under any separator."""

import csv
import io
import re
from itertools import islice
from typing import (
    Any,
    Callable,
    Dict,
    Iterable,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
)

from podtune.data.columns import Names, Row, excerpt, folded, listed
from podtune.data.encoding import TextFile
from podtune.data.files import RECORD_CHARACTERS, too_large
from podtune.data.layouts import Layouts
from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\ud800"  # No decoded text holds this.
_HEADER_LINES = 30  # The header is among these.
_HEADER_LINES_IN_TEXT = 5  # Fewer, since a folder may hold a great many small texts.
_LONGEST_START = 2**18  # Characters up to the header's end.
_FENCE = "```"
_SAMPLED_ROWS = 100_000
_SPACED_QUOTES = re.compile(' +".*"')
_QUOTING = 'Put such a cell in double quotes, and write each quote within it twice ("").'


class Header(NamedTuple):
    names: Names
    separator: str
    start: int  # The lines above it.
    end: int  # The lines above the first row.
    is_spaced: bool  # A space follows its separators.
    cells: int  # Including the empty ones after its last name.


Candidates = Sequence[List[Header]]  # For each of the first lines, the headers that it could be.


def headers_in(text: TextFile, *, is_sure: bool) -> Candidates:
    """Fewer lines are tried unless the file `is_sure` to be a table."""
    return list(_possible_headers(text, _HEADER_LINES if is_sure else _HEADER_LINES_IN_TEXT))


def headers_among(rows: Sequence[List[str]]) -> Candidates:
    """For rows that are in cells already, as a sheet's are."""
    return [
        [Header(names, "", start, start + 1, False, len(cells))] if (names := _names(cells)) else []
        for start, cells in enumerate(rows[:_HEADER_LINES])
    ]


def choose_header(candidates: Candidates, layouts: Layouts, *, is_sure: bool) -> Optional[Header]:
    """Return the header, if any. It takes more evidence unless the file `is_sure` to be a table."""
    header = _first_fitting(candidates, layouts.without_chats, is_sure)
    return header or (_first_fitting(candidates, layouts, is_sure) if is_sure else None)


def _first_fitting(candidates: Candidates, layouts: Layouts, is_sure: bool) -> Optional[Header]:
    widest_title = 0
    for headers in candidates:
        for header in (each for each in headers if layouts.fitting(each.names)):
            # A lone word such as "text" may well be a cell of another table, or part of a story.
            if len(layouts.used(header.names)) > 1:
                return header
            if is_sure and widest_title < max(_width(header), 2):
                return header
            if _width(header) > 1 and not (header.start or header.is_spaced):
                return header
        widest_title = max([widest_title, *map(_width, headers)])
    return None


def missing_header(place: Place, candidates: Candidates, layouts: Layouts) -> InputError:
    """Return an error that names the likeliest header: the first line of the usual width."""
    lines = [headers for headers in candidates if headers]
    if not lines:
        return InputError(f"{place} has no header in its first {_HEADER_LINES} lines.")
    shapes = [(header.separator, _width(header)) for headers in lines for header in headers]
    common = [shape for shape in shapes if shape[1] > 1 and shapes.count(shape) > len(lines) / 2]
    usual = max(common, key=shapes.count, default=shapes[0])
    splits = [header for headers in lines for header in headers if header.separator == usual[0]]
    cells = next(header.cells for header in splits if _width(header) == usual[1])
    # A header has more names than the rows have cells if a column is mostly empty.
    header = next(each for each in splits if each.cells == cells and _width(each) >= usual[1])
    return layouts.mismatch(
        Row(place._replace(number=header.start + 1), header.names, header.names)
    )


def read_table(text: TextFile, header: Header, layouts: Layouts, tally: Tally) -> Iterator[Row]:
    is_fenced = False  # As a table that was copied from a chat is.
    for number, line in enumerate(islice(text.lines(), header.start), start=1):
        is_fenced |= line.startswith(_FENCE)
        event = Event.TITLE_LINE if line.strip(f'{_SEPARATORS}" \n') else Event.EMPTY_ROW
        tally.add(event, Place(text.name, number))
    rows = (
        (Place(text.name, number), [] if is_fenced and cells == [_FENCE] else cells)
        for number, cells in _split(text, header, _quoting(text, header))
    )
    yield from rows_under(header, rows, layouts, tally)


def rows_under(
    header: Header, rows: Iterable[Tuple[Place, List[str]]], layouts: Layouts, tally: Tally
) -> Iterator[Row]:
    names, width = header.names, len(header.names)
    used = layouts.used(names)
    needed, first_name = max(used) + 1, names[0].strip()
    for place, cells in rows:
        if not any(map(str.strip, cells)):
            tally.add(Event.EMPTY_ROW, place)
            continue
        has_more = any(map(str.strip, cells[width:]))
        # A spreadsheet with a note beside its table gives every line as many cells.
        if len(cells) < needed or (has_more and len(cells) != header.cells):
            raise _wrong_cell_count(place, cells, names)
        if has_more:
            tally.add(Event.UNNAMED_CELL, place)
        if width > 1 and cells[0].strip() == first_name and _repeats(cells, names):
            tally.add(Event.REPEATED_HEADER, place)
            continue
        if len(cells) < width:
            tally.add(Event.SHORT_ROW, place)
        if header.separator == "\t" and any("\n" in cell and "\t" in cell for cell in cells):
            tally.add(Event.JOINED_LINES, place)  # Or two stray quotes have swallowed rows.
        if header.is_spaced and any(index and cells[index].startswith(" ") for index in used):
            tally.add(Event.SPACED_CELL, place)
        yield Row(place, names, [*cells, *[""] * (width - len(cells))])


def _possible_headers(text: TextFile, count: int) -> Iterator[List[Header]]:
    """Yield how each of the first lines splits under each separator, the widest first."""
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_CHARACTERS))
    with text.open() as stream:
        lines = list(islice(io.StringIO(stream.read(_LONGEST_START)), count))
    for start in range(len(lines)):
        headers = []
        for separator in _SEPARATORS:
            reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
            try:
                cells = next(reader)
            except csv.Error:
                continue
            # A comma in the only column is part of its text.
            separator = separator if len(cells) > 1 else _NO_SEPARATOR
            names = _names(cells)
            is_markdown = separator == "|" and lines[start].startswith("|")
            if names and not is_markdown:
                end, is_spaced = start + reader.line_num, f"{separator} " in lines[start]
                headers.append(Header(names, separator, start, end, is_spaced, len(cells)))
        yield sorted(headers, key=_width, reverse=True)


def _names(cells: List[str]) -> Names:
    """Drop the empty cells after the last name."""
    end = max((number for number, cell in enumerate(cells, start=1) if cell.strip()), default=0)
    return tuple(cells[:end])


def _width(header: Header) -> int:
    return sum(bool(name.strip()) for name in header.names)


def _quoting(text: TextFile, header: Header) -> Dict[str, Any]:
    """Return csv.reader's options: a spreadsheet's quoting, unless only another gives a table."""
    width = len(header.names)

    def holds(test: Callable[[List[str]], bool], quoting: Dict[str, Any]) -> bool:
        rows = islice(_split(text, header, quoting), _SAMPLED_ROWS)
        try:
            return all(test(cells) for _, cells in rows if any(map(str.strip, cells)))
        except InputError:
            return False

    def fits(cells: List[str]) -> bool:
        return len(cells) >= width and not any(cells[width:])

    def fits_unspaced(cells: List[str]) -> bool:
        return fits(cells) and not any(map(_SPACED_QUOTES.fullmatch, cells[1:]))

    other: Dict[str, Any]
    if header.separator == "\t":  # Programs that write tabs often quote nothing.
        other, is_usual = {"quoting": csv.QUOTE_NONE}, holds(fits, {})
    elif header.is_spaced:  # People type "a", "b".
        other, is_usual = {"skipinitialspace": True}, holds(fits_unspaced, {})
    else:
        return {}
    return other if not is_usual and holds(fits, other) else {}


def _split(
    text: TextFile, header: Header, quoting: Dict[str, Any]
) -> Iterator[Tuple[int, List[str]]]:
    """Yield the line number and the cells of each row."""
    lines = islice(text.lines(), header.end, None)
    reader = csv.reader(lines, delimiter=header.separator, strict=True, **quoting)
    number = header.end + 1
    try:
        for cells in reader:
            yield number, cells
            number = header.end + reader.line_num + 1
    except csv.Error as error:
        place = Place(text.name, number)
        if "limit" in str(error):
            raise too_large(place, "Is a closing quote missing?") from None
        if "NUL" in str(error):  # Before Python 3.11.
            raise InputError(f"{place}: there is a zero byte. Remove it.") from None
        problem = "is never closed" if "end of data" in str(error) else "is followed by more text"
        raise InputError(
            f"{place}: a cell starts with a quote that {problem}. {_QUOTING} "
            f"The columns are {listed(header.names)}."
        ) from None


def _repeats(cells: List[str], names: Names) -> bool:
    return list(map(folded, cells[: len(names)])) == list(map(folded, names))


def _wrong_cell_count(place: Place, cells: List[str], names: Names) -> InputError:
    cause = "a separator" if len(cells) > len(names) else "a line break"
    return InputError(
        f"{place}: the row that starts with {excerpt(cells[0])} has {len(cells)} "
        f"cell{'' if len(cells) == 1 else 's'}, but the columns are {listed(names)}. "
        f"Does a cell hold {cause}? {_QUOTING}"
    )
