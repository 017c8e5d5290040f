"""A loss that never gathers logits."""

from typing import Optional

import numpy as np
import popxl
from popxl import ops
from popxl.ops._record import apply
from popxl.tensor import _local_value
from popxl_addons.transforms.available_memory_proportion import _check

from ._statistics import LOSSES, STATISTICS

_REDUCTIONS = ("mean", "sum", "none")


def cross_entropy_sharded_loss(
    logits: popxl.Tensor,
    indices: popxl.Tensor,
    ignore_index: Optional[popxl.Tensor] = None,
    replica_grouping: Optional[popxl.ReplicaGrouping] = None,
    reduction: str = "mean",
    available_memory_proportion: float = 0.4,
) -> popxl.Tensor:
    """The same loss on every member of the group, each of which holds `(rows, classes)` logits.

    From `indices` and from the tensor `ignore_index`, each member has subtracted its first class.
    """
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is one of {_REDUCTIONS}, not {reduction!r}.")
    _check([available_memory_proportion])
    rows = _local_value(indices).shape
    is_fit = len(_local_value(logits).shape) == 2 and logits.shape[:1] == rows
    if not (is_fit and logits.dtype.is_floating_point and indices.dtype.is_int):
        raise ValueError(
            f"Expected (rows, classes) logits and (rows,) integers, not {logits!r} and {indices!r}."
        )

    # A shifted label may be negative, which an unsigned one reaches by wrapping around.
    labels = ops.cast(indices, popxl.int32)
    if ignore_index is None:
        kept: popxl.Tensor = popxl.constant(np.ones(rows, bool))
    else:
        kept = ~ops.equal(labels, ops.cast(ignore_index, popxl.int32).reshape(()))
    own = apply(STATISTICS, logits, labels, kept)
    shards = ops.collectives.replicated_all_gather(own, group=replica_grouping)
    losses = apply(LOSSES, logits, labels, kept, shards)

    if reduction != "none":
        losses = ops.sum(losses)
    if reduction == "mean":
        losses = losses / ops.sum(ops.cast(kept, popxl.float32))
    return ops.cast(losses, logits.dtype)
