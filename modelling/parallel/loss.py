"""Cross-entropy over logits that are split by vocabulary, and never gathered."""

from typing import Optional, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

from .group import Group, Replicas

#: Added to or put in place of a float32 score that must take no probability.
IMPOSSIBLE = -1e30


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    replica_grouping: Replicas,
    *,
    vocab_size: Optional[int] = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Each label's loss in float32, equal on every shard, and 0 if it is negative or ignored.

    `logits` has this shard's classes on a last axis, and `labels` holds ordinary ids. Classes from
    `vocab_size` on are padding. A label among them or beyond has an infinite loss.
    """
    group = Group(replica_grouping)
    if not logits.shape or logits.shape[:-1] != labels.shape or labels.dtype.is_floating_point:
        raise ValueError(
            f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    shape, width = labels.shape, logits.shape[-1]
    vocab_size = width * group.size if vocab_size is None else vocab_size
    if not 0 < vocab_size <= width * group.size:
        raise ValueError(f"{group.size} shards of {width} logits cannot hold {vocab_size} classes.")
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")

    logits = ops.cast(logits, popxl.float32).reshape((-1, width))
    labels, first_class = ops.cast(labels, popxl.int32).flatten(), group.shard_index() * width
    labels = ops.where(ops.equal(labels, popxl.constant(ignore_index)), popxl.constant(-1), labels)
    total, picked = shard_statistics(logits, labels, first_class, vocab_size)
    if label_smoothing:
        classes = popxl.constant(np.arange(width)) + first_class
        is_real = ops.greater(popxl.constant(vocab_size), classes)
        mean = ops.sum(ops.where(is_real, logits, popxl.constant(0.0)), axis=1) / vocab_size
        picked = picked * (1 - label_smoothing) + mean * label_smoothing
    losses = losses_from_statistics(total, picked, labels, group)
    is_known = ops.greater(popxl.constant(vocab_size), labels)
    return ops.where(is_known, losses, popxl.constant(np.inf)).reshape(shape)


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
