"""Cross-entropy over logits that are split by vocabulary, and never gathered."""

from typing import Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

from .arguments import check_sizes
from .group import Group, Replicas

#: Added to or put in place of a float32 score that must take no probability.
IMPOSSIBLE = -1e30


def vocab_parallel_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    replica_grouping: Replicas,
    *,
    vocab_size: int,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Return each label's float32 loss on every shard, or 0 if it is negative or ignored.

    `logits` has this shard's classes on a last axis, and `labels` holds ordinary ids. `vocab_size`
    counts the real classes of all the shards. It has no default, because nothing in a shard tells
    padding from logits of 0. A label in the padding or beyond has an infinite loss.
    """
    group = Group(replica_grouping)
    if not logits.shape or logits.shape[:-1] != labels.shape or labels.dtype.is_floating_point:
        raise ValueError(
            f"Logits of shape {logits.shape} need integer labels of shape {logits.shape[:-1]}, "
            f"not {labels.dtype} of shape {labels.shape}."
        )
    shape, width = labels.shape, logits.shape[-1]
    _check_vocabulary(vocab_size, width, group.size)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")

    logits = ops.cast(logits, popxl.float32).reshape((-1, width))
    labels, first_class = ops.cast(labels, popxl.int32).flatten(), group.shard_index() * width
    labels = ops.where(ops.equal(labels, popxl.constant(ignore_index)), popxl.constant(-1), labels)
    total, picked = shard_statistics(logits, labels, first_class, vocab_size)
    if label_smoothing:
        real = mask_padding_logits(logits, first_class, vocab_size, 0.0)
        mean = ops.sum(real, axis=1) / vocab_size
        picked = picked * (1 - label_smoothing) + mean * label_smoothing
    return losses_from_statistics(total, picked, labels, vocab_size, group).reshape(shape)


def mask_padding_logits(
    logits: Tensor, first_class: Tensor, vocab_size: int, padding: float = IMPOSSIBLE
) -> Tensor:
    """Replace a shard's float32 logits beyond the vocabulary with `padding`."""
    is_real = ops.greater(popxl.constant(vocab_size), _classes(logits, first_class))
    return ops.where(is_real, logits, popxl.constant(padding))


def shard_statistics(
    logits: Tensor, labels: Tensor, first_class: Tensor, vocab_size: int
) -> Tuple[Tensor, Tensor]:
    """Return each row's log-sum-exp on this shard, and its label's logit, or 0 if on another."""
    logits = ops.cast(logits, popxl.float32)
    is_label = ops.equal(_classes(logits, first_class), labels.reshape((-1, 1)))
    real = mask_padding_logits(logits, first_class, vocab_size)
    # The SDK does not promise a stable logsumexp, and GPT-2's logits lie below -100.
    top = ops.max(real.detach(), axis=1, keepdims=True)
    total = ops.log(ops.sum(ops.exp(real - top), axis=1)) + top.flatten()
    return total, ops.sum(ops.where(is_label, logits, popxl.constant(0.0)), axis=1)


def losses_from_statistics(
    total: Tensor, picked: Tensor, labels: Tensor, vocab_size: int, group: Group
) -> Tensor:
    """Combine every shard's `shard_statistics` into losses, with three small all-reduces."""
    top = group.largest(total)
    losses = ops.log(group.close(ops.exp(total - top))) + (top - group.close(picked))
    is_known = ops.greater(popxl.constant(vocab_size), labels)
    losses = ops.where(is_known, losses, popxl.constant(np.inf))
    return ops.where(ops.greater(labels, popxl.constant(-1)), losses, popxl.constant(0.0))


def _classes(logits: Tensor, first_class: Tensor) -> Tensor:
    return popxl.constant(np.arange(logits.shape[1])) + first_class


def _check_vocabulary(vocab_size: int, width: int, shards: int) -> None:
    check_sizes(vocab_size=vocab_size)
    if vocab_size > width * shards:
        raise ValueError(f"{shards} shards of {width} logits cannot hold {vocab_size} classes.")
    if shards > 1 and vocab_size == width > 1:  # Gathered logits would get the wrong gradient.
        raise ValueError(
            f"vocab_size is {vocab_size}, and each of {shards} shards has that many logits. Give "
            "the size of the whole vocabulary, and only this shard's part of it, as a head "
            "without gather_output does."
        )
