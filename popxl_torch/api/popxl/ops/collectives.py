"""Ops across the replicas of a group, which is all of them by default."""

import math
from typing import Callable, List, Optional, Sequence

from popxl_torch.engine.ir.graph import Place, ProgramError
from popxl_torch.engine.ir.notices import warn
from popxl_torch.engine.ir.state import Grouping
from popxl_torch.engine.ops import collectives as engine
from popxl_torch.engine.ops.shaping import PAD_FLAT, RESHAPE

from .. import _layout
from ..context import get_current_context, get_ir
from ..replica_grouping import ReplicaGrouping, _or_all_replicas
from ..tensor import Tensor, _local_value
from ._record import apply, apply_many, axis_of, overwrite, renamed
from ._shaping import squeeze

_Group = Optional[ReplicaGrouping]


def _grouping(group: _Group) -> Grouping:
    group = _or_all_replicas(group)
    if group._ir is not get_ir():
        raise ValueError(f"{group!r} belongs to another Ir.")
    if not group.is_const:
        raise NotImplementedError(f"A collective needs a constant stride, which {group!r} lacks.")
    return group._core


def to_collective_op(op: str) -> str:
    """The reduction that a name stands for."""
    op = "mean" if op == "mul" else op  # a defect of the SDK, which programs would meet there
    if op not in engine.REDUCTIONS:
        raise ValueError(f"{op!r} is not a reduction. Use one of {engine.REDUCTIONS}.")
    return op


def _named_after(t: Tensor, suffix: str, result: Tensor) -> Tensor:
    """Programs pair results with other tensors by sorting their names, so these are the SDK's."""
    return renamed(result, f"{t.name}_{suffix}")


def replicated_all_reduce(t: Tensor, op: str = "add", group: _Group = None) -> Tensor:
    """No gradient passes through it. The addons have forms that are differentiable."""
    total = apply(engine.ALL_REDUCE, t, group=_grouping(group), how=to_collective_op(op))
    return _named_after(t, "all_reduce", total)


def replicated_all_reduce_(t: Tensor, op: str = "add", group: _Group = None) -> Tensor:
    total = overwrite(engine.ALL_REDUCE, t, group=_grouping(group), how=to_collective_op(op))
    return _named_after(t, "all_reduce", total)


def _own_chunk(t: Tensor, axis: int, group: Grouping) -> Tensor:
    return apply(engine.OWN_CHUNK, t, apply(engine.POSITION, group=group), group=group, axis=axis)


def replicated_slice(t: Tensor, axis: int = 0, group: _Group = None) -> Tensor:
    """This replica's chunk of an axis. An axis with one element for each is dropped."""
    grouping = _grouping(group)
    if axis_of(t, axis) != axis:
        raise ValueError(f"Collectives take no negative axis. Write axis={axis_of(t, axis)}.")
    if t.shape[axis] % grouping.size:
        raise ValueError(f"Axis {axis} of {t!r} does not divide among {grouping.size} replicas.")
    if axis and t.shape[axis] == grouping.size > 1:
        warn(
            f"On an IPU, only axis 0 can be sliced into single elements, not axis {axis} of "
            f"{t!r}. Transpose it to the front first."
        )
    chunk = _own_chunk(t, axis, grouping)
    return squeeze(chunk, [axis]) if chunk.shape[axis] == 1 else chunk


def _flat_chunk(t: Tensor, group: _Group, is_shard: bool) -> Tensor:
    grouping = _grouping(group)
    size = -(-math.prod(_local_value(t).shape) // grouping.size)
    chunk = _own_chunk(apply(PAD_FLAT, t, shape=(size * grouping.size,)), 0, grouping)
    return apply(RESHAPE, chunk, shape=(size,), meta_shape=t.shape) if is_shard else chunk


def replica_sharded_slice(t: Tensor, group: _Group = None) -> Tensor:
    return _named_after(t, "sharded_slice", _flat_chunk(t, group, is_shard=True))


def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: _Group = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    total = apply(engine.ALL_REDUCE, t, group=_grouping(group), how=to_collective_op(op))
    chunk = _flat_chunk(total, group, configure_output_for_replicated_tensor_sharding)
    return _named_after(t, "reduce_scattered", apply(engine.SCATTERED, chunk))


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: _Group = None, output_shape: str = "auto"
) -> Tensor:
    """The gradient is this replica's slice of its own incoming one, not of their sum."""
    grouping, whole = _grouping(group), _local_value(t).spec.meta_shape
    if output_shape == "auto":
        output_shape = "meta_shape" if whole else "concat"
    if output_shape not in ("concat", "new_axis", "meta_shape"):
        raise ValueError(f"output_shape is auto, concat, new_axis or meta_shape: {output_shape!r}.")
    if axis < 0 and t.rank + axis > 0:
        warn(f"A negative axis gathers along axis 0. For axis {axis}, write {t.rank + axis}.")
    if output_shape == "new_axis" and axis > 0:
        raise NotImplementedError(f"A new axis is gathered as axis 0, not as axis {axis}.")
    if output_shape == "new_axis" or not t.shape:
        t, axis = t.reshape((1, *t.shape)), 0
    gathered = apply(engine.ALL_GATHER, t, group=grouping, axis=axis_of(t, max(axis, 0)))
    if output_shape != "meta_shape":
        return gathered
    if not whole or t.nelms != -(-math.prod(whole) // grouping.size):
        raise ValueError(
            f"{t!r} is not one of {grouping.size} shards of a tensor. "
            "Gather over exactly the replicas that share it out."
        )
    return gathered[: math.prod(whole)].reshape(whole)


def _across_ipus(forwards: bool, backwards: bool) -> Callable[..., List[Tensor]]:
    def reduce(
        ts: Sequence[Tensor], ipus: Optional[Sequence[int]] = None, op: str = "add"
    ) -> List[Tensor]:
        """Takes and returns a tensor on each of several IPUs of one replica."""
        places = _places(ts, ipus)
        if len({_local_value(t).spec for t in ts}) != 1:
            raise ProgramError(f"all_reduce needs tensors of one shape and dtype, not {ts}.")
        how = to_collective_op(op)
        with get_current_context()._moving_to(max(places, key=lambda place: place.ipu)):
            results = apply_many(
                engine.ACROSS_IPUS, *ts, how=how, forwards=forwards, backwards=backwards
            )
        for t, result, place in zip(ts, results, places):
            t._value.place, result._value.place = t._value.place or place, place
        return results

    return reduce


def _places(ts: Sequence[Tensor], ipus: Optional[Sequence[int]]) -> List[Place]:
    known = [_local_value(t).place for t in ts]
    if ipus is None:
        if None in known:
            raise ValueError(f"{ts[known.index(None)]!r} is on no IPU yet. Pass ipus.")
        ipus = [place.ipu for place in known if place]
    if not ts or not len(ts) == len(ipus) == len(set(ipus)):
        raise ValueError(f"Each of {len(ts)} tensors needs an IPU of its own, unlike {ipus}.")
    for t, place, ipu in zip(ts, known, ipus):
        if place and place.ipu != ipu:
            raise ValueError(f"{t!r} is on IPU {place.ipu}, not {ipu}. Use ops.ipu_copy.")
    return [place or Place(ipu) for place, ipu in zip(known, ipus)]


all_reduce = _across_ipus(forwards=True, backwards=True)
all_reduce_identical_inputs = _across_ipus(forwards=False, backwards=True)
all_reduce_identical_grad_inputs = _across_ipus(forwards=True, backwards=False)

_layout.publish(
    globals(),
    {
        "all_reduce": "all_reduce_identical_inputs all_reduce_identical_grad_inputs",
        "collectives": "to_collective_op",
        "replicated_reduce_scatter": "replica_sharded_slice replicated_slice",
    },
)
