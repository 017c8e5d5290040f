"""Ops that read or write at positions known only at run time."""

from dataclasses import replace
from typing import Any, List, Sequence, Tuple

import torch
from torch import Tensor

from ..graph import Flow, Node, Op, Result, Spec, Value
from .specs import like_first


def _inside(indices: Tensor, t: Tensor, axis: int) -> Tuple[Tensor, Tensor]:
    """The indices, flat and clamped to the axis, and a mask of those that were in range."""
    flat = indices.reshape(-1).long()
    clamped = flat.clamp(0, t.shape[axis] - 1)
    return clamped, (clamped == flat).view((-1,) + (1,) * (t.dim() - axis - 1))


def _gather(t: Tensor, indices: Tensor, axis: int, outside: float) -> Tensor:
    if t.is_cpu and not indices.dim() and 0 <= (index := int(indices.item())) < t.shape[axis]:
        return t.select(axis, index).clone()  # a loop's look-up, in a third of the calls
    clamped, inside = _inside(indices, t, axis)
    picked = t.index_select(axis, clamped).masked_fill_(~inside, outside)
    return picked.view(t.shape[:axis] + indices.shape + t.shape[axis + 1 :])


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
    adds_into=_add_at,
)
ADD_AT = Op("sparse_accumulate", _add_at, infer=like_first, mutates=1)

SCATTER = Op(
    "scatter",
    lambda t, indices, values, axis: t.scatter_(axis, indices.long(), values),
    Flow.PYTORCH,
    like_first,
    mutates=1,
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
    "dynamic_slice", _window, Flow.PYTORCH, _window_specs, Result.VIEW, steered_by=(1,)
)
DYNAMIC_UPDATE = Op(
    "dynamic_update", _update_window, Flow.PYTORCH, like_first, mutates=1, steered_by=(1,)
)
