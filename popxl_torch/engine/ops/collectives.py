"""Ops across the replicas of a group. In one process they are plain tensor arithmetic."""

import functools
from dataclasses import replace
from typing import Any, Callable, Dict, List, Optional

import torch
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, Result, Spec, Value
from ..ir.notices import warn
from ..ir.state import Grouping
from .specs import like_first

_COMBINE: Dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "add": torch.add,
    "mean": torch.add,
    "square_add": torch.add,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.logical_and,
    "or": torch.logical_or,
}
REDUCTIONS = tuple(_COMBINE)
REGION_ADVICE = (
    "Open a split region with replicated_all_reduce_identical_inputs, and close it with "
    "replicated_all_reduce_identical_grad_inputs, from popxl_addons.ops.replicated_all_reduce_TP."
)


def _all_reduce(members: List[Tensor], group: Optional[Grouping], how: str = "add") -> Tensor:
    first = members[0]
    if how in ("and", "or"):
        members = [member.bool() for member in members]
    if len(members) == 1 and how != "square_add":
        return members[0].to(first.dtype, copy=True)
    if how == "mean" or (len(members) > 2 and first.is_floating_point()):  # round only once
        members = [dtypes.widened(first), *members[1:]]
    if how == "square_add":
        members = [member * member for member in members]
    total = functools.reduce(_COMBINE[how], members)
    return (total / len(members) if how == "mean" else total).to(first.dtype)


def _sum(name: str, gradient: Any) -> Op:
    return Op(name, _all_reduce, gradient, like_first, collective=True)


def _summed_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    return [tape(SUM_BOTH_WAYS, grad, group=node.attrs["group"])]


def _checked_sum_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    """Sum the gradient, and warn at run time if every member's gradient is the same."""

    def run(members: List[Tensor], group: Grouping, how: str = "add") -> Tensor:
        first, *others = members
        is_checked = first.is_cpu and len(members) == group.size > 1
        if is_checked and all(map(first.equal, others)) and first.any():
            warn(
                "Every replica has the same gradient here, and replicated_all_reduce sums it. If "
                f"this closes a split region, it comes out {group.size} times too large. "
                f"{REGION_ADVICE}",
                node.location,
            )
        return _all_reduce(members, group, how)

    return [tape(replace(SUM_BOTH_WAYS, run=run), grad, group=node.attrs["group"])]


ALL_REDUCE = Op("replicated_all_reduce", _all_reduce, infer=like_first, collective=True)
SUM_BOTH_WAYS = _sum("replicated_all_reduce_TP", _checked_sum_gradient)
#: For sums that every member goes on to use with its own shard, whose gradients may still agree.
SUM_BOTH_WAYS_UNCHECKED = replace(SUM_BOTH_WAYS, gradient=_summed_gradient)
SUM_FORWARDS = _sum(
    "replicated_all_reduce_identical_grad_inputs",
    lambda tape, node, grad: (tape(SUM_BACKWARDS, grad, group=node.attrs["group"]),),
)
SUM_BACKWARDS: Op = Op(
    "replicated_all_reduce_identical_inputs",
    lambda t, group: t,
    _summed_gradient,
    like_first,
    Result.VIEW,
)

#: Marks the result of a reduce-scatter, which the SDK cannot differentiate.
SCATTERED = Op("replicated_reduce_scatter", lambda t: t, Flow.REFUSED, like_first, Result.VIEW)


def _across_ipus(*ts: Tensor, how: str, forwards: bool, backwards: bool) -> Any:
    sources = [_all_reduce(list(ts), None, how)] * len(ts) if forwards else ts
    copies = [t.clone() for t in sources]
    return copies if len(copies) > 1 else copies[0]


def _across_ipus_gradient(tape: Any, node: Node, *grads: Value) -> List[Value]:
    how, forwards, backwards = (node.attrs[key] for key in ("how", "forwards", "backwards"))
    if how not in ("add", "mean"):
        raise tape.refusal(node)
    results = tape(ACROSS_IPUS, *grads, how=how, forwards=backwards, backwards=forwards)
    return results if len(grads) > 1 else [results]


#: Reduces over the IPUs of one replica: the values, their gradients, or both.
ACROSS_IPUS: Op = Op("all_reduce", _across_ipus, _across_ipus_gradient, lambda *ts, **attrs: ts)

#: This replica's place in its group. The compiler makes it a constant on each.
POSITION = Op("position", infer=lambda group: [Spec((), dtypes.int32)])


def _resized(t: Spec, axis: int, size: int) -> List[Spec]:
    return [replace(t, shape=(*t.shape[:axis], size, *t.shape[axis + 1 :]), meta_shape=())]


def _own_chunk(t: Tensor, position: Tensor, group: Grouping, axis: int) -> Tensor:
    size = t.shape[axis] // group.size
    return t.narrow(axis, int(position) * size, size)


def _all_gather_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    return [tape(OWN_CHUNK, grad, tape(POSITION, group=node.attrs["group"]), **node.attrs)]


OWN_CHUNK = Op(
    "replicated_slice",
    _own_chunk,
    lambda tape, node, grad: (tape(ALL_GATHER, grad, **node.attrs),),
    lambda t, position, group, axis: _resized(t, axis, t.shape[axis] // group.size),
    Result.VIEW,
    host_operands=(1,),
)
ALL_GATHER: Op = Op(
    "replicated_all_gather",
    lambda members, group, axis: torch.cat(members, axis),
    _all_gather_gradient,
    lambda t, group, axis: _resized(t, axis, t.shape[axis] * group.size),
    collective=True,
)
