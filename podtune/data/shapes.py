"""Find the rows among the values of JSON or YAML, in whatever shape a program laid them out."""

from typing import Any, Iterable, Iterator, List, Optional, Tuple

from podtune.data.columns import Names, Row, excerpt, listed, row_of
from podtune.data.layouts import Layouts
from podtune.data.messages import is_chat
from podtune.data.tally import Event, Place, Tally
from podtune.errors import InputError

_SPLIT_KEYS = {"columns", "name", "index", "data", "index_names", "column_names"}


def as_rows(
    items: Iterable[Tuple[Place, Any]], layouts: Layouts, tally: Tally, noun: str, advice: str
) -> Iterator[Row]:
    """Yield a row for each item of a list: objects, texts, chats, or lists under a header.

    An error calls an object `noun`, and ends with `advice`.
    """
    has_objects = False
    header: Optional[Names] = None
    for number, (place, value) in enumerate(items):
        if value is None or value == ():
            tally.add(Event.EMPTY_ROW, place)
        elif isinstance(value, tuple):
            has_objects = True
            yield row_of(place, value)
        elif isinstance(value, str) and not has_objects:
            yield Row(place, ("text",), [value])
        elif is_chat(value):
            yield Row(place, ("messages",), [value])
        elif isinstance(value, list) and header:
            yield row_of(place, _zipped(place, header, value))
        elif number == 0 and _are_names(value) and layouts.fitting(tuple(value)):
            header = tuple(value)
        elif isinstance(value, list):
            raise InputError(f"{place}: this is a list with no header, not {noun}. {advice}")
        else:
            raise not_an_object(place, value, noun, advice)


def not_an_object(place: Place, value: Any, noun: str, advice: str) -> InputError:
    found = excerpt(value) if isinstance(value, str) else "this"
    return InputError(f"{place}: {found} is not {noun}. {advice}")


def unwrapped(place: Place, value: Any, layouts: Layouts) -> List[Tuple[Place, Any]]:
    """Find any records in a file that is one object: under a key, by id, or as pandas has them."""
    if not (isinstance(value, tuple) and value):
        return []
    whole, plain = row_of(place, value), layouts.without_chats
    if plain.fitting(whole.names):
        records = _by_column(whole, plain)
    else:
        records = _nested(whole, plain) or _nested(whole, layouts) or _by_column(whole, layouts)
        records = records or _split(whole)
    return [(Place(place.file, n, "record"), record) for n, record in enumerate(records, start=1)]


def _by_column(whole: Row, layouts: Layouts) -> List[Any]:
    _, names, parts = whole
    if not (layouts.fitting(names) and all(isinstance(part, (list, tuple)) for part in parts)):
        return []
    columns = [dict(part if isinstance(part, tuple) else enumerate(part)) for part in parts]
    # Keys that are not numbers are a table's index, unless they are the fields of one record.
    is_one_record = len(parts) < 2 or is_chat(list(parts)) or layouts.takes_parts(names)
    if not all(column.keys() == columns[0].keys() for column in columns) or not all(
        (str(key).isdigit() or not is_one_record)
        and (is_chat(cell) or not isinstance(cell, (list, tuple)))
        for index in layouts.used(names)
        for key, cell in columns[index].items()
    ):
        return []
    return [tuple(zip(names, (column[key] for column in columns))) for key in columns[0]]


def _nested(whole: Row, layouts: Layouts) -> List[Any]:
    place, names, parts = whole

    def is_record(item: Any) -> bool:
        return isinstance(item, tuple) and bool(layouts.fitting(row_of(place, item).names))

    if all(map(is_record, parts)):
        return list(parts)
    lists = {
        name: part
        for name, part in zip(names, parts)
        if isinstance(part, list) and any(map(is_record, part))
    }
    if len(lists) > 1:
        raise InputError(
            f"{place}: there are records under each of {', '.join(map(excerpt, lists))}. "
            "Save the ones to use in a file of their own."
        )
    return next(iter(lists.values()), [])


def _split(whole: Row) -> List[Any]:
    """Read pandas' orients "split" and "tight", and any other records under "data"."""
    parts = dict(zip(whole.names, whole.values))
    data = parts.get("data")
    if not isinstance(data, list):
        return []
    if parts.keys() <= _SPLIT_KEYS and _are_names(parts.get("columns")):
        places = (Place(whole.place.file, n, "record") for n in range(1, len(data) + 1))
        return [_zipped(place, parts["columns"], row) for place, row in zip(places, data)]
    if parts.keys() <= _SPLIT_KEYS and "name" in parts:  # A Series.
        return [((str(parts["name"] or "text"), cell),) for cell in data]
    # These lack the wanted columns, but theirs are the ones for the error to name.
    return data if all(isinstance(item, tuple) for item in data) else []


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _zipped(place: Place, names: Names, cells: Any) -> Tuple[Tuple[str, Any], ...]:
    if not (isinstance(cells, list) and len(cells) == len(names)):
        raise InputError(f"{place}: the row does not have one value for each of {listed(names)}.")
    return tuple(zip(names, cells))
