"""Cross-entropy over logits that are split by vocabulary, and never gathered."""

from typing import Optional, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

from .group import Group, Replicas

#: Added to or put in place of a float32 score that must take no probability.
IMPOSSIBLE = -1e30


def vocab_parallel_cross_entropy(
    logits: Tensor, labels: Tensor, replica_grouping: Replicas, *, vocab_size: Optional[int] = None
) -> Tensor:
    """Each row's loss in float32, equal on every shard, and 0 where the label is negative.

    `logits` is (rows, this shard's classes), and `labels` holds ordinary ids. Classes from
    `vocab_size` on are padding, and a label among them gives a meaningless loss.
    """
    group, width = Group(replica_grouping), logits.shape[1]
    labels, first_class = ops.cast(labels, popxl.int32), group.shard_index() * width
    statistics = shard_statistics(logits, labels, first_class, vocab_size or width * group.size)
    return losses_from_statistics(*statistics, labels, group)


def shard_statistics(
    logits: Tensor, labels: Tensor, first_class: Tensor, vocab_size: int
) -> Tuple[Tensor, Tensor]:
    """The log-sum-exp of each row's real logits here, and its label's logit, or 0 if elsewhere."""
    logits = ops.cast(logits, popxl.float32)
    classes = popxl.constant(np.arange(logits.shape[1])) + first_class
    is_real = ops.greater(popxl.constant(vocab_size), classes)
    is_label = ops.equal(classes, labels.reshape((-1, 1)))
    total = ops.logsumexp(ops.where(is_real, logits, popxl.constant(IMPOSSIBLE)), axis=1)
    return total, ops.sum(ops.where(is_label, logits, popxl.constant(0.0)), axis=1)


def losses_from_statistics(total: Tensor, picked: Tensor, labels: Tensor, group: Group) -> Tensor:
    top = group.largest(total)
    losses = ops.log(group.close(ops.exp(total - top))) + (top - group.close(picked))
    return ops.where(ops.greater(labels, popxl.constant(-1)), losses, popxl.constant(0.0))
