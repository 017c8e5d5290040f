"""An all-gather that ignores shapes."""

from typing import Optional

from popxl import ReplicaGrouping, Tensor, ops


def replicated_all_gather_strided(t: Tensor, group: Optional[ReplicaGrouping] = None) -> Tensor:
    """The members' elements in one row, or in the `meta_shape` of a shard. Has no gradient."""
    piece = t if t.meta_shape else t.flatten()
    return ops.collectives.replicated_all_gather(piece, group=group).detach()
