"""Read the wanted columns of a Parquet file."""

import gzip
import shutil
import tempfile
from contextlib import ExitStack
from typing import Any, Iterator, List

from podtune.data.columns import Layouts, Row
from podtune.data.files import DataFile
from podtune.data.tally import Place
from podtune.errors import InputError

_ROWS_AT_ONCE = 256
_BUFFER_BYTES = 2**20


def read_parquet(file: DataFile, layouts: Layouts) -> Iterator[Row]:
    import pyarrow  # type: ignore[import-untyped]
    import pyarrow.parquet  # type: ignore[import-untyped]

    with ExitStack() as stack:
        stream = stack.enter_context(file.open())
        if isinstance(stream, gzip.GzipFile):  # Parquet is read out of order.
            packed, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, stream)
        try:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = tuple(table.schema_arrow.names)
            if not layouts.fitting(names):
                raise layouts.mismatch(Place(file.name), names)
            wanted = [names[index] for index in layouts.used(names)]
            number = 0
            for batch in table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False):
                read = tuple(batch.schema.names)
                for values in zip(*map(_values, batch.columns)):
                    number += 1
                    yield Row(Place(file.name, number, "row"), read, values)
        except (pyarrow.ArrowException, OSError, UnicodeError) as error:
            reason = " ".join(str(error).split()).rstrip(".")
            raise InputError(
                f"{file.name} cannot be read as Parquet ({reason}). Export it again."
            ) from None


def _values(column: Any) -> List[Any]:
    from pyarrow import types

    if types.is_floating(column.type):  # Arrow spells a float32 0.1 as 0.1, and 2.0 as 2.
        return [None if text == "nan" else text for text in column.cast("string").to_pylist()]
    return list(map(_value, column.to_pylist()))


def _value(value: Any) -> Any:
    if value is None or isinstance(value, (str, bool)):
        return value
    if isinstance(value, dict):
        return tuple((name, _value(part)) for name, part in value.items())
    if isinstance(value, (list, tuple)):
        return list(map(_value, value))
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
