"""Three all-reduces that add or average: forwards, backwards or both ways."""

from typing import Any, List, Optional, Tuple

from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops._record import apply
from popxl.ops.collectives import _grouping
from popxl_addons._placement import tile_set
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops import replicated_all_reduce_TP as summing
from popxl_addons.rts import _per_tensor_graph, _require_add_or_mean

from popxl_torch.engine.ir.graph import Node, Op, Result, Value
from popxl_torch.engine.ops.collectives import ALL_REDUCE, SUM_BACKWARDS
from popxl_torch.engine.ops.specs import like_first

_Group = Optional[ReplicaGrouping]


def replicated_all_reduce_strided(t: Tensor, op: str = "add", group: _Group = None) -> Tensor:
    """The sum or mean over the group, whose gradient is reduced in the same way."""
    if _require_add_or_mean(op) == "add":
        return summing.replicated_all_reduce(t, op, group)
    mean = ops.collectives.replicated_all_reduce(t, op, group)
    return apply(_MEAN, mean, t, group=_grouping(group), backwards=True)


def replicated_all_reduce_strided_identical_inputs(
    t: Tensor, op: str = "add", group: _Group = None
) -> Tensor:
    """The identity, whose gradient is added or averaged over the group."""
    same = summing.replicated_all_reduce_identical_inputs(t, group=group)
    if _require_add_or_mean(op) == "add":
        return same
    return apply(_MEAN, same, t, group=_grouping(group), backwards=True)


def replicated_all_reduce_strided_identical_grad_inputs(
    t: Tensor, op: str = "add", group: _Group = None
) -> Tensor:
    """The sum or mean over the group, whose gradient is the identity."""
    if _require_add_or_mean(op) == "add":
        return summing.replicated_all_reduce_identical_grad_inputs(t, op, group)
    mean = ops.collectives.replicated_all_reduce(t, op, group)
    return apply(_MEAN, mean, t, group=_grouping(group), backwards=False)


def replicated_all_reduce_strided_graph(
    tensors: NamedTensors, op: str = "add", group: _Group = None, use_io_tiles: bool = False
) -> Tuple[GraphWithNamedArgs, List[str]]:
    """A graph that reduces tensors like these, and its outputs' names. Only fast mode runs it."""

    def reduce(key: str, t: Tensor) -> Tensor:
        with tile_set(use_io_tiles):
            t = ops.io_tile_copy(t) if use_io_tiles else t
            return apply(_MIXED_UP, replicated_all_reduce_strided(t, op, group))

    return _per_tensor_graph("all_reduce_strided", tensors, reduce)


def _mean_gradient(tape: Any, node: Node, grad: Value) -> List[Optional[Value]]:
    group = node.attrs["group"]
    if node.attrs["backwards"]:
        return [None, tape(ALL_REDUCE, grad, group=group, how="mean")]
    return [None, tape(SUM_BACKWARDS, grad, group=group)]


#: Its value is its first operand, but its gradient goes to the second, averaged if `backwards`.
_MEAN = Op(
    "replicated_all_reduce_strided",
    lambda value, source, group, backwards: value,
    _mean_gradient,
    like_first,
    Result.VIEW,
)
_MIXED_UP = Op(
    "replicated_all_reduce_strided_graph",
    lambda t: t,
    lambda tape, node, grad: (grad,),
    like_first,
    Result.VIEW,
    sdk_fault=(
        "mixes up its arguments in Poplar SDK 3.4. Call replicated_all_reduce_strided on each "
        "tensor, as in tensors.map(...), or use rts.reduce_replica_sharded_graph."
    ),
)
