"""A reduction of which each member keeps one part."""

from typing import Optional

from popxl import ReplicaGrouping, Tensor, ops
from popxl_addons.rts import _require_add_or_mean


def replicated_reduce_scatter_strided(
    t: Tensor,
    op: str = "add",
    group: Optional[ReplicaGrouping] = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """This replica's flat slice of the sum or mean, padded with zeros. Has no gradient."""
    _require_add_or_mean(op)
    return ops.collectives.replicated_reduce_scatter(
        t, op, group, configure_output_for_replicated_tensor_sharding
    ).detach()
