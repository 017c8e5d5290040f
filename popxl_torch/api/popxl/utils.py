"""Conversion of host data."""

from typing import Any, Optional

import numpy as np
import torch

from popxl_torch.engine.dtypes import is_uniform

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
        x = (x.float() if x.dtype == torch.bfloat16 else x).detach().numpy()
    array = np.asarray(x)
    if array.dtype.kind not in "biufc":
        raise ValueError(f"A {type(x).__name__} is not numeric host data.")
    narrowed = _NARROWER.get(array.dtype.name, array.dtype) if downcast else array.dtype
    target = dtype.as_numpy() if dtype else narrowed
    if isinstance(x, np.memmap):
        if x.dtype != target or not x.flags.c_contiguous:
            raise ValueError(
                "A memmap is used as it is, so it must have the right dtype and order."
            )
        return x
    return array.astype(target, order="C", copy=copy)


def _snapshot(x: Any, dtype: Optional[dtypes.dtype], downcast: bool, **float8: Any) -> np.ndarray:
    """Like `to_numpy`, but one element broadcast stays one element."""
    if isinstance(x, np.ndarray) and is_uniform(x):
        return np.broadcast_to(to_numpy(x.flat[0], dtype, downcast, **float8), x.shape)
    return to_numpy(x, dtype, downcast, **float8)
