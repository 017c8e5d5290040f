"""Read the wanted columns of a Parquet or Arrow file."""

import datetime
import gzip
import json
import re
import shutil
import tempfile
from contextlib import ExitStack
from typing import IO, Any, Iterator, List, Optional

from podtune.data.columns import Names, Number, Row
from podtune.data.files import DataFile, Kind
from podtune.data.layouts import Layouts
from podtune.data.tally import Place
from podtune.errors import InputError

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 2**20
_FILE_MARK = b"ARROW1"  # Without it, the file is a stream, as `datasets` writes.
_JSON_TYPE = "extension<arrow.json>"
_SECONDS = re.compile(r"(:\d\d:\d\d)(\.\d{6})?")


def read_columns(
    file: DataFile, kind: Kind, layouts: Optional[Layouts], rule: int
) -> Iterator[Row]:
    """Without `layouts`, every column is wanted."""
    import pyarrow  # type: ignore[import-untyped]

    batches = _parquet_batches if kind is Kind.PARQUET else _arrow_batches
    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if isinstance(stream, gzip.GzipFile):  # Both are read out of order.
            packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, stream)
        try:
            number = 0
            for batch in batches(stream, layouts):
                names = tuple(batch.schema.names)
                for values in zip(*(_values(column, rule) for column in batch.columns)):
                    number += 1
                    yield Row(Place(file.name, number, "row"), names, values)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise InputError(
                f"{file.name} cannot be read as {kind.value} ({reason}). Export it again."
            ) from None


def _parquet_batches(stream: IO[bytes], layouts: Optional[Layouts]) -> Iterator[Any]:
    import pyarrow.parquet  # type: ignore[import-untyped]

    table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
    names = tuple(table.schema_arrow.names)
    wanted = [names[index] for index in _wanted(names, layouts)]
    yield from table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)


def _arrow_batches(stream: IO[bytes], layouts: Optional[Layouts]) -> Iterator[Any]:
    from pyarrow import ipc

    stream.seek(0)
    is_stream = stream.read(len(_FILE_MARK)) != _FILE_MARK
    stream.seek(0)
    table = ipc.open_stream(stream) if is_stream else ipc.open_file(stream)
    wanted = _wanted(tuple(table.schema.names), layouts)
    for whole in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
        batch = whole.select(wanted)
        batch.validate(full=True)  # Arrow trusts the offsets in a file, however damaged.
        yield from (batch.slice(at, _ROWS_AT_ONCE) for at in range(0, len(batch), _ROWS_AT_ONCE))


def _wanted(names: Names, layouts: Optional[Layouts]) -> List[int]:
    """If no layout fits, all columns are read, for the error to suggest formats from."""
    return (layouts and layouts.used(names)) or list(range(len(names)))


def _values(column: Any, rule: int) -> List[Any]:
    from pyarrow import types

    if types.is_floating(column.type):  # Arrow spells a float32 0.1 as 0.1, and 2.0 as 2.
        texts = column.cast("string").to_pylist()
        return [None if text in (None, "nan") else Number(text) for text in texts]
    # Arrow's own conversion of nanoseconds, which rule 1 used, depends on whether pandas is there.
    kind = str(column.type)
    if f"content: {_JSON_TYPE}" in kind or ("[ns" in kind and rule > 1):
        return list(map(_scalar, column))
    return list(map(_value, column.to_pylist()))


def _value(value: Any) -> Any:
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, (int, float)):
        return Number(value)
    if isinstance(value, dict):
        return tuple((name, _value(part)) for name, part in value.items())
    if isinstance(value, (list, tuple)):
        return list(map(_value, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)


def _scalar(scalar: Any) -> Any:
    """Like `_value`, but slowly and by Arrow's types, which Python's values no longer show."""
    import pyarrow

    if not scalar.is_valid:
        return None
    if isinstance(scalar, pyarrow.MapScalar):
        return [list(map(_scalar, entry.values())) for entry in scalar.values]
    if isinstance(scalar, pyarrow.ListScalar):
        return list(map(_scalar, scalar.values))
    if isinstance(scalar, pyarrow.StructScalar):
        return tuple((name, _scalar(part)) for name, part in scalar.items())
    if isinstance(scalar, pyarrow.DictionaryScalar):
        return _scalar(scalar.value)
    if str(scalar.type) == _JSON_TYPE:  # How `datasets` stores content of mixed types.
        return _value(json.loads(scalar.as_py()))
    if getattr(scalar.type, "unit", None) == "ns":
        return _with_nanoseconds(scalar)
    return _value(scalar.as_py())


def _with_nanoseconds(scalar: Any) -> str:
    """Spell a timestamp, a time or a duration as Python does, with three more digits if needed."""
    import pyarrow

    micro, nano = divmod(scalar.value, 1000)
    if isinstance(scalar, pyarrow.DurationScalar):
        text = str(datetime.timedelta(microseconds=micro))
    else:
        is_time = isinstance(scalar, pyarrow.Time64Scalar)
        coarser = pyarrow.time64("us") if is_time else pyarrow.timestamp("us", scalar.type.tz)
        text = str(pyarrow.scalar(micro, coarser).as_py())
    return _SECONDS.sub(lambda m: f"{m[1]}{m[2] or '.000000'}{nano:03}", text, 1) if nano else text
