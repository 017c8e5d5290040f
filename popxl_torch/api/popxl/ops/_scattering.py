"""Ops that write, or choose, elements by index."""

import enum
from typing import Optional, Tuple, Union

from popxl_torch.engine.ir.graph import ProgramError
from popxl_torch.engine.ops import indexing as engine
from popxl_torch.engine.ops.specs import require_one_dtype

from ..tensor import Constant, Tensor, _local_value
from ._elementwise import where
from ._indexing import _require_groups, _require_integers
from ._record import apply, apply_many, axis_of, check_memory_proportion
from ._shaping import init


class ScatterReduction(enum.Enum):
    Sum = "sum"
    Max = "max"
    Min = "min"
    Mul = "mul"
    NoReduction = "none"


_IN_PYTORCH = {"sum": "sum", "max": "amax", "min": "amin", "mul": "prod", "none": "assign"}


def scatter(
    t: Tensor,
    indices: Tensor,
    values: Tensor,
    axis: int = 0,
    available_memory_proportion: Optional[float] = None,
) -> Tensor:
    check_memory_proportion(available_memory_proportion)
    require_one_dtype(_local_value(t).spec, _local_value(values).spec)
    if not t.rank == _require_integers(indices).rank == values.rank:
        raise ProgramError(f"scatter needs equal ranks, not {t!r}, {indices!r} and {values!r}.")
    axis = axis_of(t, axis)
    for place, (size, count, supply) in enumerate(zip(t.shape, indices.shape, values.shape)):
        if count > supply or (count > size and place != axis):
            raise ProgramError(f"On axis {place}, {indices!r} is longer than {t!r} or {values!r}.")
    if values.shape != indices.shape:
        values = values[tuple(map(slice, indices.shape))]
    return apply(engine.SCATTER, t, indices, values, axis=axis)


def scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: Union[ScatterReduction, str],
    initial_values: Optional[Tensor] = None,
    axis: int = 0,
    axis_size: Optional[int] = None,
    enable_index_broadcast: bool = True,
    available_memory_proportion: Optional[float] = None,
) -> Tensor:
    """Combine the elements of `data` that share an index, and `initial_values` if given."""
    sizes = axis_size, 1, enable_index_broadcast, available_memory_proportion
    return grouped_scatter_reduce(data, indices, reduction, initial_values, axis, *sizes)


def grouped_scatter_reduce(
    data: Tensor,
    indices: Tensor,
    reduction: Union[ScatterReduction, str],
    initial_values: Optional[Tensor] = None,
    axis: int = 0,
    axis_size: Optional[int] = None,
    group_size: int = 1,
    enable_index_broadcast: bool = True,
    available_memory_proportion: Optional[float] = None,
) -> Tensor:
    """Do `scatter_reduce` for each group. With several, axis 0 of every operand is the group."""
    check_memory_proportion(available_memory_proportion)
    how, axis = _IN_PYTORCH[ScatterReduction(reduction).value], axis_of(data, axis)
    _require_groups(data, _require_integers(indices), axis, group_size)
    if axis_size is None:
        axis_size = (data if initial_values is None else initial_values).shape[axis]
    shape = (*data.shape[:axis], axis_size, *data.shape[axis + 1 :])
    start = initial_values
    if start is None:
        start = init(shape, data.dtype) + 1 if how == "prod" else init(shape, data.dtype)
    if (_local_value(start).shape, start.dtype) != (shape, data.dtype):
        raise ProgramError(f"initial_values must be {data.dtype.name} {shape}, unlike {start!r}.")
    places = _aligned(indices, data, axis, group_size > 1) if enable_index_broadcast else indices
    if not enable_index_broadcast and places.shape != data.shape:
        raise ProgramError(f"Without enable_index_broadcast, {indices!r} must match {data!r}.")
    attrs = {"axis": axis, "how": how, "include_start": initial_values is not None}
    return apply(engine.SCATTER_REDUCE, data, places, start, **attrs)


def _aligned(indices: Tensor, data: Tensor, axis: int, grouped: bool) -> Tensor:
    """Reshape indices to broadcast: a vector along `axis`, and others along the leading axes."""
    shape = indices.shape
    if indices.rank == 1 + grouped:
        shape = (*shape[:-1], *[1] * (axis - grouped), shape[-1])
    shape += (1,) * (data.rank - len(shape))
    if len(shape) > data.rank or any(n not in (1, size) for n, size in zip(shape, data.shape)):
        raise ProgramError(f"{indices!r} does not broadcast to {data!r} along axis {axis}.")
    return indices.reshape(shape)


def topk(
    t: Tensor,
    k: int,
    axis: int,
    largest: bool,
    sorted: bool,
    available_memory_proportion: Optional[float] = None,
) -> Tuple[Tensor, Tensor]:
    """Return the top values and their int32 indices, sorted even if that is not asked for."""
    check_memory_proportion(available_memory_proportion)
    axis = axis_of(t, axis)
    if not 0 <= k <= t.shape[axis]:
        raise ProgramError(f"Axis {axis} of {t!r} does not have {k} elements to take.")
    values, indices = apply_many(engine.TOP_K, t, k=int(k), axis=axis, largest=bool(largest))
    return values, indices


def onehot(t: Tensor, num_classes: Tensor, values: Tensor, axis: int) -> Tensor:
    """Encode classes with `values`, which is (off, on). An index out of range is all off."""
    count = _local_value(num_classes).data
    if not isinstance(num_classes, Constant) or count is None or count.numel() != 1 or count < 1:
        raise ProgramError(f"num_classes must be like popxl.constant(10), not {num_classes!r}.")
    if _local_value(values).shape != (2,):
        raise ProgramError(f"values must hold two elements, (off, on), unlike {values!r}.")
    if not -1 <= axis <= _require_integers(t).rank:
        raise ProgramError(f"The classes' axis is -1, or 0 to {t.rank}, not {axis}.")
    mask = apply(engine.IS_CLASS, t, classes=int(count), axis=axis % (t.rank + 1))
    return where(mask, values[1], values[0])
