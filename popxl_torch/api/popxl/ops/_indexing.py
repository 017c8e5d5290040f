"""Slices, gathers and scatters, and what `tensor[...]` means."""

import builtins
from typing import Any, Dict, Iterable, Optional, Sequence, Union

import numpy as np

from popxl_torch.engine.dtypes import poison
from popxl_torch.engine.graph import Alias, ProgramError
from popxl_torch.engine.ops import indexing as engine
from popxl_torch.engine.ops.shaping import SLICE
from popxl_torch.engine.ops.specs import require_one_dtype

from .. import dtypes
from ..tensor import Tensor, _as_tensor, _local_value, constant
from ._elementwise import where
from ._record import apply, as_list, axis_of
from ._shaping import squeeze

_Bounds = Union[int, None, Iterable[Optional[int]]]


def _sliced(t: Tensor, slices: Dict[int, builtins.slice]) -> Tensor:
    whole = builtins.slice(None)
    ranges = tuple(range(size)[slices.get(axis, whole)] for axis, size in enumerate(t.shape))
    return apply(SLICE, t, ranges=ranges)


def slice(
    t: Tensor,
    start: _Bounds = None,
    stop: _Bounds = None,
    step: _Bounds = None,
    axis: _Bounds = None,
) -> Tensor:
    given = [as_list(bounds) for bounds in (start, stop, step, axis) if bounds is not None]
    count = len(given[0]) if given else 0
    if any(len(bounds) != count for bounds in given):
        raise ValueError("start, stop, step and axis must have equal lengths.")
    starts, stops, steps = (
        [None] * count if b is None else as_list(b) for b in (start, stop, step)
    )
    if any(stride not in (None, 1, -1) for stride in steps):
        raise ValueError(f"ops.slice takes steps of 1 or -1, not {step}. Indexing takes any.")
    axes = [axis_of(t, a) for a in (range(count) if axis is None else as_list(axis))]
    return _sliced(t, dict(zip(axes, map(builtins.slice, starts, stops, steps))))


def index(t: Tensor, key: Any) -> Tensor:
    if isinstance(key, (Tensor, list, np.ndarray)):
        selector = _as_tensor(key)
        if selector.dtype is dtypes.bool:
            return where(selector, t, constant(0, t.dtype))
        return gather(t, selector)
    parts = key if isinstance(key, tuple) else (key,)
    if not all(isinstance(part, (int, np.integer, builtins.slice)) for part in parts):
        raise TypeError(f"PopXL indexes by integers and slices, or by one tensor, not by {key!r}.")
    if len(parts) > t.rank:
        raise ValueError(f"{t!r} has fewer axes than {key!r}.")
    dropped = [axis for axis, part in enumerate(parts) if not isinstance(part, builtins.slice)]
    slices = dict(enumerate(parts))
    slices.update({axis: builtins.slice(parts[axis], parts[axis] + 1) for axis in dropped})
    result = _sliced(t, slices)
    if any(result.shape[axis] == 0 for axis in dropped):
        raise ValueError(f"{key!r} selects nothing of {t!r}. For the last, write its position.")
    return squeeze(result, dropped) if dropped else result


def _require_integers(indices: Tensor) -> Tensor:
    if not _local_value(indices).dtype.is_int:
        raise ProgramError(f"Indices must be integers, unlike {indices!r}.")
    return indices


def gather(
    t: Tensor,
    indices: Tensor,
    axis: int = 0,
    available_memory_proportion: Optional[float] = None,
    zero_OOR: bool = False,
) -> Tensor:
    """An index out of range gives zeros with `zero_OOR`, and poison without."""
    indices = _require_integers(indices)
    outside = 0 if zero_OOR else poison(_local_value(t).dtype).item()
    return apply(engine.GATHER, t, indices, axis=axis_of(t, axis), outside=outside)


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: Optional[float] = None,
) -> Tensor:
    require_one_dtype(_local_value(t).spec, _local_value(values).spec)
    if not t.rank == _require_integers(indices).rank == values.rank:
        raise ProgramError(f"scatter needs equal ranks, not {t!r}, {indices!r} and {values!r}.")
    return apply(engine.SCATTER, t, indices, values, axis=axis_of(t, axis))


def _window(t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> Dict[str, Any]:
    if not _require_integers(index).nelms == len(axes) == len(sizes):
        raise ProgramError(f"{index!r} needs one offset for each of {axes}, as {sizes} does.")
    return {"axes": [axis_of(t, axis) for axis in axes], "sizes": list(sizes)}


def dynamic_slice(
    t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int], no_overlap: bool
) -> Tensor:
    return apply(engine.DYNAMIC_SLICE, t, index, **_window(t, index, axes, sizes))


def _updater(alias: Alias) -> Any:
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
        if spec != _local_value(t_update).spec:
            raise ProgramError(f"{t_update!r} does not fill a window of {spec}.")
        return apply(engine.DYNAMIC_UPDATE, t, index, t_update, alias=alias, **window)

    return update


dynamic_update, dynamic_update_ = _updater(Alias.NONE), _updater(Alias.WRITE)
