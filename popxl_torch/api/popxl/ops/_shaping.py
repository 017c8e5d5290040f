"""Ops that make and rearrange tensors."""

import math
import operator
from typing import Iterable, List, Optional, Sequence, Union

import torch

from popxl_torch.engine.ir.dtypes import poison
from popxl_torch.engine.ir.graph import Alias, Shape, Spec, Value
from popxl_torch.engine.ops import shaping as engine

from .. import dtypes
from ..tensor import Tensor, _as_shape, _as_spec, _local_value
from ._record import apply, apply_many, as_list, axis_of, current_core, renamed


def init(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    name: Optional[str] = None,
    init_type: str = "zero",
    meta_shape: Optional[Iterable[int]] = None,
) -> Tensor:
    """Make a tensor on each execution: zeros, or poison if its contents are undefined."""
    if init_type not in ("zero", "undef"):
        raise ValueError(f"init_type is 'zero' or 'undef', not {init_type!r}.")
    spec = _as_spec(shape, dtype, meta_shape)
    data = torch.zeros((), dtype=dtype.storage) if init_type == "zero" else poison(dtype)
    element = Tensor._of(Value(current_core(), Spec((), dtype), data=data))
    return renamed(apply(engine.BROADCAST, element, spec=spec), name)


def reshape_handle_negative_axis(t: Tensor, shape: Iterable[int]) -> Shape:
    """Return `shape`, with its -1 replaced by the size that holds the rest of `t`."""
    sizes, count = _as_shape(shape), t.nelms
    if sizes.count(-1) > 1 or any(size == 0 or size < -1 for size in sizes):
        raise ValueError(f"A new shape has positive sizes and at most one -1, unlike {sizes}.")
    resolved = tuple(count // -math.prod(sizes) if size == -1 else size for size in sizes)
    if math.prod(resolved) != count:
        raise ValueError(f"{t!r} cannot take the shape {sizes}.")
    return resolved


def _reshape(t: Tensor, shape: Iterable[int], alias: Alias) -> Tensor:
    _local_value(t)
    return apply(engine.RESHAPE, t, alias=alias, shape=reshape_handle_negative_axis(t, shape))


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _reshape(t, shape, Alias.NONE)


def reshape_(t: Tensor, shape: Iterable[int]) -> Tensor:
    return _reshape(t, shape, Alias.VIEW)


def flatten(t: Tensor) -> Tensor:
    return reshape(t, (-1,))


def flatten_(t: Tensor) -> Tensor:
    return reshape_(t, (-1,))


def squeeze(t: Tensor, axes: Optional[Iterable[int]] = None) -> Tensor:
    ones = {axis for axis, size in enumerate(_local_value(t).shape) if size == 1}
    dropped = ones if axes is None else {axis_of(t, axis) for axis in as_list(axes)}
    if dropped - ones:
        raise ValueError(f"The axes {sorted(dropped - ones)} of {t!r} are not of size 1.")
    kept = tuple(size for axis, size in enumerate(t.shape) if axis not in dropped)
    return apply(engine.RESHAPE, t, shape=kept)


def _transpose(t: Tensor, permutation: Optional[Iterable[int]], alias: Alias) -> Tensor:
    axes = list(range(len(_local_value(t).shape)))
    order = tuple(axes[::-1]) if permutation is None else _as_shape(permutation)
    if sorted(order) != axes:
        raise ValueError(f"{order} is not a permutation of the axes of {t!r}.")
    return apply(engine.TRANSPOSE, t, alias=alias, order=order)


def transpose(t: Tensor, permutation: Optional[Iterable[int]] = None) -> Tensor:
    return _transpose(t, permutation, Alias.NONE)


def transpose_(t: Tensor, permutation: Optional[Iterable[int]] = None) -> Tensor:
    return _transpose(t, permutation, Alias.VIEW)


def split(t: Tensor, splits: Union[int, Sequence[int]], axis: int = 0) -> List[Tensor]:
    """Split along an axis. `splits` is the number of equal pieces, or their sizes."""
    axis = axis_of(t, axis)
    if isinstance(splits, Iterable):
        sizes = list(map(operator.index, splits))
    else:
        sizes = [t.shape[axis] // splits for _ in range(splits)]
    if sum(sizes) != t.shape[axis] or min(sizes, default=-1) < 0:
        raise ValueError(
            f"Axis {axis} of {t!r} cannot be split into {splits}. "
            "Give the number of equal pieces, or a list of all their sizes."
        )
    return apply_many(engine.SPLIT, t, sizes=sizes, axis=axis)


def _concat(ts: Iterable[Tensor], axis: int, alias: Alias) -> Tensor:
    pieces = list(ts)
    if not pieces:
        raise ValueError("concat needs at least one tensor.")
    if len({_local_value(piece).dtype for piece in pieces}) != 1:
        raise TypeError(f"concat needs tensors of one dtype, not {pieces}. Use ops.cast.")
    return apply(engine.CONCAT, *pieces, alias=alias, axis=axis_of(pieces[0], axis))


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat(ts, axis, Alias.NONE)


def concat_(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    return _concat(ts, axis, Alias.VIEW)
