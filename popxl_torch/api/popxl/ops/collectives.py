"""Ops across the replicas of a group, which is all of them by default."""

import math
from typing import Optional

from popxl_torch.engine.graph import Flow, Op, Result
from popxl_torch.engine.ops import collectives as engine
from popxl_torch.engine.ops.shaping import PAD_FLAT, RESHAPE
from popxl_torch.engine.ops.specs import like_first
from popxl_torch.engine.state import Grouping

from ..context import get_ir
from ..replica_grouping import ReplicaGrouping
from ..tensor import Tensor, _local_value
from ._record import apply, axis_of, overwrite
from ._shaping import squeeze

_Group = Optional[ReplicaGrouping]
_NO_GRADIENT = Op("collective_result", lambda t: t, Flow.REFUSED, like_first, Result.VIEW)


def _grouping(group: _Group) -> Grouping:
    group = group or get_ir().replica_grouping()
    if group._ir is not get_ir():
        raise ValueError(f"{group!r} belongs to another Ir.")
    if not group.is_const:
        raise NotImplementedError(f"A collective needs a constant stride, which {group!r} lacks.")
    return group._core


def _reduction(op: str) -> str:
    op = "mean" if op == "mul" else op  # a defect of the SDK, which programs would meet there
    if op not in engine.REDUCTIONS:
        raise ValueError(f"{op!r} is not a reduction. Use one of {engine.REDUCTIONS}.")
    return op


def replicated_all_reduce(t: Tensor, op: str = "add", group: _Group = None) -> Tensor:
    """No gradient passes through it. The addons have forms that are differentiable."""
    return apply(engine.ALL_REDUCE, t, group=_grouping(group), how=_reduction(op))


def replicated_all_reduce_(t: Tensor, op: str = "add", group: _Group = None) -> Tensor:
    return overwrite(engine.ALL_REDUCE, t, group=_grouping(group), how=_reduction(op))


def _own_chunk(t: Tensor, axis: int, group: Grouping) -> Tensor:
    return apply(engine.OWN_CHUNK, t, apply(engine.POSITION, group=group), group=group, axis=axis)


def replicated_slice(t: Tensor, axis: int = 0, group: _Group = None) -> Tensor:
    """This replica's chunk of an axis. An axis with one element for each is dropped."""
    axis, grouping = axis_of(t, axis), _grouping(group)
    if t.shape[axis] % grouping.size:
        raise ValueError(f"Axis {axis} of {t!r} does not divide among {grouping.size} replicas.")
    chunk = _own_chunk(t, axis, grouping)
    return squeeze(chunk, [axis]) if chunk.shape[axis] == 1 else chunk


def _flat_chunk(t: Tensor, group: _Group, is_shard: bool) -> Tensor:
    grouping = _grouping(group)
    size = -(-math.prod(_local_value(t).shape) // grouping.size)
    chunk = _own_chunk(apply(PAD_FLAT, t, shape=(size * grouping.size,)), 0, grouping)
    return apply(RESHAPE, chunk, shape=(size,), meta_shape=t.shape) if is_shard else chunk


def replica_sharded_slice(t: Tensor, group: _Group = None) -> Tensor:
    return _flat_chunk(t, group, is_shard=True)


def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: _Group = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    total = replicated_all_reduce(t, op, group)
    chunk = _flat_chunk(total, group, configure_output_for_replicated_tensor_sharding)
    return apply(_NO_GRADIENT, chunk)


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: _Group = None, output_shape: str = "auto"
) -> Tensor:
    """The gradient is this replica's slice of its own incoming one, not of their sum."""
    grouping, whole = _grouping(group), _local_value(t).spec.meta_shape
    if output_shape == "auto":
        output_shape = "meta_shape" if whole else "concat"
    if output_shape not in ("concat", "new_axis", "meta_shape"):
        raise ValueError(f"output_shape cannot be {output_shape!r}.")
    if output_shape == "new_axis" and axis > 0:
        raise NotImplementedError(f"A new axis is gathered as axis 0, not as axis {axis}.")
    if output_shape == "new_axis" or not t.shape:
        t, axis = t.reshape((1, *t.shape)), 0
    gathered = apply(engine.ALL_GATHER, t, group=grouping, axis=axis_of(t, max(axis, 0)))
    if output_shape != "meta_shape":
        return gathered
    if not whole or gathered.nelms < math.prod(whole):
        raise ValueError(f"{t!r} is not one of {grouping.size} slices of a sharded tensor.")
    return apply(_NO_GRADIENT, gathered[: math.prod(whole)].reshape(whole))
