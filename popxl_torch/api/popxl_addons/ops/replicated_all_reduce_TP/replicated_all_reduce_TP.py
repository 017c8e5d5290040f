"""Three all-reduces, which differ in whether they sum forwards, backwards or both ways."""

from typing import Optional

from popxl import ReplicaGrouping, Tensor
from popxl.ops._record import apply
from popxl.ops.collectives import _grouping

from popxl_torch.engine.ir.graph import Op
from popxl_torch.engine.ops.collectives import SUM_BACKWARDS, SUM_BOTH_WAYS, SUM_FORWARDS


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: str = "add", group: Optional[ReplicaGrouping] = None
) -> Tensor:
    """The identity, whose gradient is summed over the group."""
    return _sum(SUM_BACKWARDS, t, op, group)


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: str = "add", group: Optional[ReplicaGrouping] = None
) -> Tensor:
    """The sum over the group, whose gradient is the identity."""
    return _sum(SUM_FORWARDS, t, op, group)


def replicated_all_reduce(
    t: Tensor, op: str = "add", group: Optional[ReplicaGrouping] = None
) -> Tensor:
    """The sum over the group, whose gradient is summed too."""
    return _sum(SUM_BOTH_WAYS, t, op, group)


def _sum(kind: Op, t: Tensor, op: str, group: Optional[ReplicaGrouping]) -> Tensor:
    if op != "add":
        raise ValueError(f"{kind.name} can only add, not {op!r}.")
    return apply(kind, t, group=_grouping(group))
