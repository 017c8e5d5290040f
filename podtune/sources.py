"""What `data`, `eval_data` and `prompts` can be: paths, splits on the Hub, or Python's records."""

import datetime
import decimal
import enum
import json
import math
import numbers
import os
import re
import sys
import uuid
from itertools import islice
from typing import Any, Iterable, Iterator, Mapping, Sized, Tuple, Union

from podtune.console import counted
from podtune.errors import InputError

_WORD = r"\w[\w.-]*"
# The split is required, so a mistyped path never waits for the network, or gets a stranger's data.
HUB_SPLIT = re.compile(
    rf"(?P<repository>(?:{_WORD}/)?{_WORD})(?:/(?P<subset>{_WORD}))?(?:@(?P<revision>[^\s:]+))?"
    r":(?P<split>\w+(?:\.\w+)*)(?P<slice>\[.*\])?",
    re.ASCII,
)
_SPELT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, os.PathLike)


class Paths(Tuple[str, ...]):
    """Two or more paths, which are read in this order."""

    def __str__(self) -> str:
        return ", ".join(self)


class Records(str):
    """Records from Python, held as JSON Lines.

    Its text only describes them, so messages and copies of the settings never hold the data.
    """

    keyword: str  # The one that they were given as.
    indexer: str  # What goes between that and a row's position in brackets, as `.iloc` does.
    content: bytes


Source = Union[str, Tuple[str, ...]]


def each_of(source: Source) -> Tuple[str, ...]:
    return (source,) if isinstance(source, str) else tuple(source)


def is_table(value: Any) -> bool:
    """Tell a DataFrame, a `datasets.Dataset` or an Arrow table, without importing its library."""
    return _is_a(value, "pandas", "DataFrame") or (
        hasattr(value, "column_names") and not isinstance(value, Mapping)
    )


def is_columns(value: Any) -> bool:
    """Tell a dict of columns, such as a slice of a `Dataset`, from a record that holds a chat."""
    parts = list(value.values()) if isinstance(value, Mapping) else []
    if any(map(is_table, parts)):  # Its splits, which are refused by name.
        return True
    are_lists = all(isinstance(p, Sized) and not isinstance(p, (str, Mapping)) for p in parts)
    if not (are_lists and len(set(map(len, parts))) == 1):
        return False
    firsts = (cell for part in parts for cell in islice(part, 1))
    return not any(isinstance(cell, Mapping) and {"role", "from"} & set(cell) for cell in firsts)


def to_records(keyword: str, given: Any) -> Records:
    """Copy a table, a dict of columns, or a list of dicts and chats."""
    indexer = ".iloc" if _is_a(given, "pandas", "DataFrame") else ""
    lines = []
    for index, row in enumerate(_rows(keyword, given)):
        try:
            lines.append(json.dumps(_record(_plain(row)), ensure_ascii=False) + "\n")
        except (TypeError, RecursionError) as error:
            cause = "is nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(f"{keyword}{indexer}[{index}] {cause}.") from None
    if not lines:
        raise InputError(f"{keyword} is empty: it holds no records.")
    records = Records(f"<{type(given).__name__} of {counted(len(lines), 'row')}>")
    records.keyword, records.indexer = keyword, indexer
    # Half of a character becomes JSON's escape for it, which the reader then reports.
    records.content = "".join(lines).encode(errors="backslashreplace")
    return records


def _is_a(value: Any, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def _rows(keyword: str, given: Any) -> Iterable[Any]:
    if isinstance(given, Mapping):
        if any(map(is_table, given.values())):
            raise InputError(
                f"{keyword} has the splits {', '.join(map(str, given))}. "
                f"Give one, as in {keyword}[{next(iter(given))!r}]."
            )
        if not is_columns(given):
            raise InputError(
                f"{keyword} is a dict, but not of equal columns. Put a record in a list."
            )
        return _by_column(given)
    if not hasattr(given, "__len__"):  # A stream may never end.
        raise InputError(f"{keyword} has no length. Put the records that you want in a list.")
    if _is_a(given, "pandas", "DataFrame"):
        return _frame_rows(keyword, given)
    if _is_a(given, "datasets", "Dataset"):
        return _dataset_rows(given)
    return given.to_pylist() if is_table(given) else given


def _by_column(columns: Mapping[Any, Any]) -> Iterator[Mapping[Any, Any]]:
    return (dict(zip(columns, cells)) for cells in zip(*columns.values()))


def _frame_rows(keyword: str, frame: Any) -> Iterator[Mapping[Any, Any]]:
    for name in frame.columns[frame.columns.duplicated()]:
        raise InputError(f"{keyword} has two columns called {name!r}. Rename one.")
    # By column, since rows would turn whole numbers into floats, and float32 into float64.
    index = {name: frame.index.get_level_values(name) for name in frame.index.names if name}
    columns = {name: column.array for name, column in (*index.items(), *frame.items())}
    return _by_column(columns)


def _dataset_rows(dataset: Any) -> Iterable[Mapping[str, Any]]:
    if dataset.format["type"] == "custom":  # A transform makes its rows.
        return dataset
    # Images and sound are stored as bytes. Reading them would decode them, with other libraries.
    names = [each.name for each in dataset.features.arrow_schema if "binary" not in str(each.type)]
    return dataset.select_columns(names).with_format(None)


def _record(row: Any) -> Any:
    if isinstance(row, list) and row and all(isinstance(message, dict) for message in row):
        return {"messages": row}
    if not isinstance(row, dict):
        raise TypeError('is no record. Give a dict, such as {"prompt": ..., "completion": ...}')
    return row


def _plain(value: Any) -> Any:
    """Return a value that JSON can hold. It never fails, since the column may well go unused."""
    if value is None or isinstance(value, (str, int)):
        return value
    if isinstance(value, Mapping):
        return {str(name): _plain(part) for name, part in value.items()}
    if hasattr(value, "_asdict"):
        return _plain(value._asdict())
    if isinstance(value, (list, tuple)):
        return list(map(_plain, value))
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, (*_SPELT, enum.Enum)) or _is_a(value, "numpy", "datetime64"):
        return str(value)
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        number = float(str(value) if hasattr(value, "dtype") else value)  # A float32 0.1 stays 0.1.
        return None if math.isnan(number) else number
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return {"type": type(value).__name__}  # A format that names it is told that it is no text.
