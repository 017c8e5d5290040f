"""Conversion of host data, and tables as text."""

import itertools
from typing import Any, Optional, Sequence

import numpy as np
import torch

from popxl_torch.engine.ir.dtypes import is_uniform

from . import dtypes

_NARROWER = {"float64": np.float32, "int64": np.int32, "uint64": np.uint32}


def to_numpy(
    x: Any,
    dtype: Optional[dtypes.dtype] = None,
    downcast: bool = True,
    copy: bool = True,
    log2_scale: Optional[int] = None,
    nan_on_overflow: Optional[bool] = None,
) -> np.ndarray:
    """`x` as a C-ordered array: of `dtype` if given, or else narrowed to 32 bits."""
    if log2_scale is not None or nan_on_overflow is not None:
        raise NotImplementedError("popxl_torch has no float8.")
    if isinstance(x, torch.Tensor):
        if x.dtype == torch.bfloat16 and dtype is None:
            raise ValueError("PopXL has no bfloat16. Convert the data with .float() or .half().")
        x = (x.float() if x.dtype == torch.bfloat16 else x).detach().numpy()
    if hasattr(x, "meta_shape"):
        raise TypeError(f"{x!r} is no host data. Read it with a stream, or from a Session.")
    array = np.asarray(x)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"A {type(x).__name__} is not numeric host data.")
    narrowed = _NARROWER.get(array.dtype.name, array.dtype) if downcast else array.dtype
    target = _as_dtype(dtype).as_numpy() if dtype is not None else narrowed
    if isinstance(x, np.memmap):
        if x.dtype != target or not x.flags.c_contiguous:
            raise ValueError(
                "A memmap is used as it is, so it must have the right dtype and order."
            )
        return x
    return array.astype(target, order="C", copy=copy)


def table_to_string(
    rows: Sequence[Sequence[Any]], delimiter: str = " | ", header: bool = True
) -> str:
    """Aligned columns. A rule is drawn under the first row if that is a header."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in itertools.zip_longest(*cells, fillvalue="")]
    lines = [delimiter.join(map(str.ljust, row, widths)) for row in cells]
    if header and lines:
        lines.insert(1, "-" * max(map(len, lines)))
    return "\n".join(lines)


def _as_dtype(given: Any) -> dtypes.dtype:
    if not isinstance(given, dtypes.dtype):
        raise TypeError(f"Expected a dtype such as popxl.float32, not {given!r}.")
    return given


def _snapshot(x: Any, dtype: Optional[dtypes.dtype], downcast: bool, **float8: Any) -> np.ndarray:
    """Like `to_numpy`, but one element broadcast stays one element."""
    if isinstance(x, np.ndarray) and is_uniform(x):
        return np.broadcast_to(to_numpy(x.flat[0], dtype, downcast, **float8), x.shape)
    return to_numpy(x, dtype, downcast, **float8)
