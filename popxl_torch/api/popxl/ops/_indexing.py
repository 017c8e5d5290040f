"""Slices and gathers, and what `tensor[...]` means."""

import builtins
from typing import Any, Callable, Dict, Iterable, List, Optional, Sequence, Tuple, Union

import numpy as np
import torch

from popxl_torch.engine.ir.dtypes import poison
from popxl_torch.engine.ir.graph import Alias, ProgramError
from popxl_torch.engine.ops import indexing as engine
from popxl_torch.engine.ops.shaping import SLICE

from .. import dtypes
from ..tensor import Tensor, _as_tensor, _local_value, constant
from ._elementwise import where
from ._record import apply, as_list, axis_of, check_memory_proportion
from ._shaping import concat, squeeze

_Bounds = Union[int, None, Iterable[Optional[int]]]
_INSTEAD = {
    type(None): "To add an axis, use t.reshape.",
    type(...): "Write a colon for each leading axis, as in t[:, :, 0].",
}


def _sliced(t: Tensor, slices: Dict[int, builtins.slice], alias: Alias = Alias.NONE) -> Tensor:
    whole, shape = builtins.slice(None), _local_value(t).shape
    if any(isinstance(n, Tensor) for s in slices.values() for n in (s.start, s.stop, s.step)):
        raise TypeError("A slice's bounds are numbers. For a tensor, use ops.dynamic_slice.")
    ranges = tuple(range(size)[slices.get(axis, whole)] for axis, size in enumerate(shape))
    return apply(SLICE, t, alias=alias, ranges=ranges)


def process_args(
    start: _Bounds = None, stop: _Bounds = None, step: _Bounds = None, axis: _Bounds = None
) -> Tuple[List[Any], List[Any], List[Any], List[Any]]:
    """Return the arguments of `slice` as lists, with an entry for each sliced axis."""
    starts, stops, steps, axes = (
        None if bounds is None else as_list(bounds) for bounds in (start, stop, step, axis)
    )
    lengths = {len(bounds) for bounds in (starts, stops, steps, axes) if bounds is not None}
    if len(lengths) > 1:
        raise ValueError("start, stop, step and axis must have equal lengths.")
    count = max(lengths, default=0)
    open_ends = [None] * count
    return starts or open_ends, stops or open_ends, steps or [1] * count, axes or [*range(count)]


def _slicer(alias: Alias) -> Callable[..., Tensor]:
    def slice(
        t: Tensor,
        start: _Bounds = None,
        stop: _Bounds = None,
        step: _Bounds = None,
        axis: _Bounds = None,
    ) -> Tensor:
        starts, stops, steps, axes = process_args(start, stop, step, axis)
        if any(stride not in (None, 1, -1) for stride in steps):
            raise ValueError(f"ops.slice takes steps of 1 or -1, not {step}. Indexing takes any.")
        slices = {axis_of(t, a): builtins.slice(*s) for a, *s in zip(axes, starts, stops, steps)}
        if len(slices) < len(axes):
            raise ValueError(f"The axes {axes} name one axis twice.")
        return _sliced(t, slices, alias)

    return slice


slice, slice_ = _slicer(Alias.NONE), _slicer(Alias.VIEW)


def subsample(t: Tensor, strides: Union[int, Sequence[int]]) -> Tensor:
    """Take every nth element along each leading axis, starting with the first."""
    strides = as_list(strides)
    if len(strides) > len(_local_value(t).shape) or any(stride < 1 for stride in strides):
        raise ValueError(f"{strides} is not a positive stride for each axis of {t!r}.")
    return _sliced(t, {axis: builtins.slice(None, None, n) for axis, n in enumerate(strides)})


def index(t: Tensor, key: Any) -> Tensor:
    if isinstance(key, (Tensor, list, np.ndarray, torch.Tensor)):
        selector = _as_tensor(key)
        if selector.dtype is dtypes.bool:
            return where(selector, t, constant(0, t.dtype))
        if not selector.dtype.is_int:
            raise TypeError(f"An index holds integers or bools, unlike {selector!r}.")
        return gather(t, selector)
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if not isinstance(part, (int, np.integer, builtins.slice)):
            advice = _INSTEAD.get(type(part), "To index an inner axis by a tensor, use ops.gather.")
            raise TypeError(f"PopXL cannot index with {part!r} in this place. {advice}")
    if len(parts) > t.rank:
        raise ValueError(f"{t!r} has fewer axes than {key!r}.")
    dropped = [axis for axis, part in enumerate(parts) if not isinstance(part, builtins.slice)]
    for axis in dropped:
        size = t.shape[axis]
        if parts[axis] == -1:
            raise ValueError(f"In PopXL the index -1 selects nothing. Write {size - 1} instead.")
        if not -size <= parts[axis] < size:
            raise ValueError(f"Axis {axis} of {t!r} has no element {parts[axis]}.")
    slices = dict(enumerate(parts))
    slices.update({axis: builtins.slice(parts[axis], parts[axis] + 1) for axis in dropped})
    result = _sliced(t, slices)
    return squeeze(result, dropped) if dropped else result


def _require_integers(indices: Tensor) -> Tensor:
    if not _local_value(indices).dtype.is_int:
        raise ProgramError(f"Indices must be integers, unlike {indices!r}. Use ops.cast.")
    return indices


def _require_groups(t: Tensor, indices: Tensor, axis: int, groups: int) -> None:
    if groups != 1 and (axis == 0 or not t.shape[:1] == indices.shape[:1] == (groups,)):
        raise ProgramError(
            f"With group_size={groups}, axis 0 of both {t!r} and {indices!r} must have that "
            "size, and another axis must be the indexed one."
        )


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: Optional[float] = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Select along an axis. An index out of range gives zeros with `zero_OOR`, or else poison."""
    check_memory_proportion(available_memory_proportion)
    indices = _require_integers(indices)
    outside = 0 if zero_OOR else poison(_local_value(t).dtype).item()
    return apply(engine.GATHER, t, indices, axis=axis_of(t, axis), outside=outside)


def tied_gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: Optional[float] = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Gather from a table that an IPU lays out for a matmul."""
    return gather(t, indices, axis, available_memory_proportion, zero_OOR)


def groupedgather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    group_size: int = 1,
    available_memory_proportion: Optional[float] = None,
    zero_OOR: bool = False,
) -> Tensor:
    """Gather from `t[g]` with `indices[g]`, for each group. `axis` is one of `t`'s."""
    axis, options = axis_of(t, axis), (available_memory_proportion, zero_OOR)
    _require_groups(t, _require_integers(indices), axis, group_size)
    if group_size == 1:
        return gather(t, indices, axis, *options)
    return concat(gather(t[g : g + 1], indices[g], axis, *options) for g in range(group_size))


def _window(t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> Dict[str, Any]:
    if not _require_integers(index).nelms == len(axes) == len(sizes):
        raise ProgramError(f"{index!r} needs one offset for each of {axes}, as {sizes} does.")
    places = [axis_of(t, axis) for axis in axes]
    fits = all(0 < size <= t.shape[axis] for axis, size in zip(places, sizes))
    if not fits or len(set(places)) < len(places):
        raise ProgramError(f"{t!r} has no window of sizes {sizes} on the axes {axes}.")
    return {"axes": places, "sizes": list(map(int, sizes))}


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    return apply(engine.DYNAMIC_SLICE, t, index, **_window(t, index, axes, sizes))


def _updater(alias: Alias) -> Callable[..., Tensor]:
    def update(
        t: Tensor,
        index: Tensor,
        t_update: Tensor,
        axes: Sequence[int],
        sizes: Sequence[int],
        no_overlap: bool,
    ) -> Tensor:
        window = _window(t, index, axes, sizes)
        (spec,) = engine.DYNAMIC_SLICE.specs([_local_value(t).spec, index._value.spec], window)
        if (_local_value(t_update).shape, t_update.dtype) != (spec.shape, spec.dtype):
            raise ProgramError(f"{t_update!r} does not fill a window of {spec}.")
        return apply(engine.DYNAMIC_UPDATE, t, index, t_update, alias=alias, **window)

    return update


dynamic_update, dynamic_update_ = _updater(Alias.NONE), _updater(Alias.WRITE)
