"""Ops that read or write at positions known only at run time."""

from dataclasses import replace
from typing import Any, List, Sequence, Tuple

import torch
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, Result, Spec, Value
from .specs import like_first, of_numbers


def _inside(indices: Tensor, t: Tensor, axis: int) -> Tuple[Tensor, Tensor]:
    """Return the indices, flat and clamped to the axis, and a mask of those that were in range."""
    flat = indices.reshape(-1).long()
    clamped = flat.clamp(0, t.shape[axis] - 1)
    return clamped, (clamped == flat).view((-1,) + (1,) * (t.dim() - axis - 1))


def _gather(t: Tensor, indices: Tensor, axis: int, outside: float) -> Tensor:
    shape = t.shape[:axis] + indices.shape + t.shape[axis + 1 :]
    if t.is_cpu and indices.numel() == 1:  # A loop's look-up, or one token's, takes few calls.
        index = int(indices.item())
        if not 0 <= index < t.shape[axis]:
            return t.new_full(shape, outside)
        return t.select(axis, index).clone(memory_format=torch.contiguous_format).view(shape)
    clamped, inside = _inside(indices, t, axis)
    return t.index_select(axis, clamped).masked_fill_(~inside, outside).view(shape)


def _add_at(total: Tensor, rows: Tensor, indices: Tensor, axis: int, **attrs: Any) -> Tensor:
    clamped, inside = _inside(indices, total, axis)
    rows = rows.reshape(total.shape[:axis] + clamped.shape + total.shape[axis + 1 :])
    return total.index_add_(axis, clamped, rows.masked_fill(~inside, 0).to(total.dtype))


def _scatter_rows(rows: Tensor, indices: Tensor, axis: int, spec: Spec) -> Tensor:
    total = rows.new_zeros(spec.shape, dtype=torch.promote_types(rows.dtype, torch.float32))
    return _add_at(total, rows, indices, axis).to(rows.dtype)


def _gather_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    t, indices = node.inputs
    return [tape(_SCATTER_ROWS, grad, indices, axis=node.attrs["axis"], spec=t.spec)]


GATHER = Op(
    "gather",
    _gather,
    _gather_gradient,
    lambda t, indices, axis, outside: [
        Spec(t.shape[:axis] + indices.shape + t.shape[axis + 1 :], t.dtype)
    ],
)
_SCATTER_ROWS = Op(
    "scatter_rows",
    _scatter_rows,
    Flow.REFUSED,
    lambda rows, indices, axis, spec: [spec],
    accumulating=Op("scatter_rows_into", _add_at, mutates=1),
)
ADD_AT = Op("sparse_accumulate", _add_at, infer=like_first, mutates=1)

SCATTER = Op(
    "scatter",
    lambda t, indices, values, axis: t.scatter_(axis, indices.long(), values),
    Flow.PYTORCH,
    like_first,
    mutates=1,
)


def _scatter_reduce(
    data: Tensor, indices: Tensor, start: Tensor, axis: int, how: str, include_start: bool
) -> Tensor:
    places = indices.long().expand(data.shape)
    if how == "assign":
        return start.scatter(axis, places, data)
    wide = dtypes.widened if data.is_floating_point() else Tensor.long
    total = wide(start).scatter_reduce(axis, places, wide(data), how, include_self=include_start)
    return total.to(data.dtype)


#: Places that no index names keep their value in `start`.
SCATTER_REDUCE = Op(
    "scatter_reduce", _scatter_reduce, Flow.PYTORCH, lambda data, indices, start, **attrs: [start]
)


def _top_k(t: Tensor, k: int, axis: int, largest: bool) -> Tuple[Tensor, Tensor]:
    values, indices = t.topk(k, axis, largest)
    return values, indices.int()


def _top_k_specs(t: Spec, k: int, axis: int, largest: bool) -> List[Spec]:
    shape = (*t.shape[:axis], k, *t.shape[axis + 1 :])
    return [Spec(shape, t.dtype), Spec(shape, dtypes.int32)]


def _top_k_gradient(tape: Any, node: Node, grad: Value, _: Value) -> List[Value]:
    zeros = tape.zeros(node.inputs[0].spec)
    return [tape(SCATTER, zeros, node.outputs[1], grad, axis=node.attrs["axis"])]


TOP_K = Op("topk", _top_k, _top_k_gradient, of_numbers(_top_k_specs))


def _is_class(t: Tensor, classes: int, axis: int) -> Tensor:
    numbers = torch.arange(classes, device=t.device)
    return t.long().unsqueeze(axis) == numbers.view(classes, *[1] * (t.dim() - axis))


#: Inserts an axis of classes, along which only the one that an element names is True.
IS_CLASS = Op(
    "onehot",
    _is_class,
    infer=lambda t, classes, axis: [Spec((*t.shape[:axis], classes, *t.shape[axis:]), dtypes.bool)],
)


def _window(t: Tensor, index: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> Tensor:
    for axis, start, size in zip(axes, index.reshape(-1).tolist(), sizes):
        if not 0 <= start <= t.shape[axis] - size:
            raise IndexError(f"A window of {size} at {start} overruns an axis of {t.shape[axis]}.")
        t = t.narrow(axis, int(start), size)
    return t


def _window_specs(t: Spec, index: Spec, axes: Sequence[int], sizes: Sequence[int]) -> List[Spec]:
    resized = dict(zip(axes, sizes))
    shape = tuple(resized.get(axis, size) for axis, size in enumerate(t.shape))
    return [replace(t, shape=shape, meta_shape=())]


def _update_window(t: Tensor, index: Tensor, update: Tensor, **window: Sequence[int]) -> Tensor:
    _window(t, index, **window).copy_(update)
    return t


DYNAMIC_SLICE = Op(
    "dynamic_slice", _window, Flow.PYTORCH, _window_specs, Result.VIEW, host_operands=(1,)
)
DYNAMIC_UPDATE = Op(
    "dynamic_update", _update_window, Flow.PYTORCH, like_first, mutates=1, host_operands=(1,)
)
