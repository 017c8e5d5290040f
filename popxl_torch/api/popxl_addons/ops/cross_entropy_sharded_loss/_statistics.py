"""The sharded loss as engine ops: a few numbers for each row, and their combination."""

from typing import Any, List

import torch
from torch import Tensor

from popxl_torch.engine.ir import dtypes
from popxl_torch.engine.ir.graph import Flow, Node, Op, Spec, Value
from popxl_torch.engine.ir.notices import warn

# What a shard tells the others about each row.
_FIELDS = _LOG_SUM, _TARGET, _OWNS, _LABEL, _KEPT = range(5)


def _owned(logits: Tensor, labels: Tensor, kept: Tensor) -> Tensor:
    return kept & (labels >= 0) & (labels < logits.shape[1])


def _columns(logits: Tensor, labels: Tensor) -> Tensor:
    return labels.long().clamp(0, logits.shape[1] - 1)[:, None]


def _statistics(logits: Tensor, labels: Tensor, kept: Tensor) -> Tensor:
    target = logits.gather(1, _columns(logits, labels))[:, 0]
    fields = logits.float().logsumexp(1), target, _owned(logits, labels, kept), labels, kept
    return torch.stack([field.float() for field in fields])[None]


def _losses(logits: Tensor, labels: Tensor, kept: Tensor, shards: Tensor) -> Tensor:
    surprise = shards[:, _LOG_SUM].logsumexp(0) - shards[:, _TARGET]
    return surprise.masked_fill(shards[:, _OWNS] == 0, 0).sum(0)


def _gradient(
    upstream: Tensor, logits: Tensor, labels: Tensor, kept: Tensor, shards: Tensor, location: str
) -> Tensor:
    if shards.is_cpu:  # elsewhere, looking would make the host wait
        _warn_of_labels(shards[..., upstream != 0], logits.shape[1], location)
    grad = (logits.float() - shards[:, _LOG_SUM].logsumexp(0)[:, None]).exp_()
    grad.scatter_add_(1, _columns(logits, labels), -_owned(logits, labels, kept)[:, None].float())
    return grad.mul_(upstream[:, None]).masked_fill_(~kept[:, None], 0).to(logits.dtype)


def _warn_of_labels(shards: Tensor, classes: int, location: str) -> None:
    """Warn of labels that the shards disagree on, among the rows that get a gradient."""
    shards = shards[..., shards[:, _KEPT].any(0).bool()]
    whole = shards[:, _LABEL] + classes * torch.arange(len(shards))[:, None]
    drift = whole - whole[0]  # the same for every row, if a wrong offset was subtracted
    if not shards[:, _KEPT].all():
        warn(
            "Some shards ignore a row that others keep. Subtract each shard's first class from "
            "ignore_index, as from the labels.",
            location,
        )
    elif drift.any() and (drift == drift[:, :1]).all():
        warn(
            f"The labels of shard k are not those of shard 0 less k * {classes}, its first class. "
            "Shift labels by the head's width, not by Embedding.offsets, which are rounded to 16.",
            location,
        )
    elif not shards[:, _OWNS].any(0).all():
        warn(
            "A label lies outside every shard, so it has no loss but does have a gradient. Pass "
            "it as ignore_index, shifted like the labels.",
            location,
        )


def _differentiate(tape: Any, node: Node, upstream: Value) -> List[Value]:
    return [tape(_GRADIENT, upstream, *node.inputs, location=node.location)]


STATISTICS = Op(
    "cross_entropy_statistics",
    _statistics,
    infer=lambda logits, labels, kept: [Spec((1, len(_FIELDS), *labels.shape), dtypes.float32)],
)
#: Each row's loss in float32. Only the logits have a gradient, which needs no communication.
LOSSES = Op(
    "cross_entropy_sharded_loss",
    _losses,
    _differentiate,
    lambda logits, labels, kept, shards: [Spec(labels.shape, dtypes.float32)],
)
_GRADIENT = Op(
    "cross_entropy_sharded_gradient",
    _gradient,
    Flow.REFUSED,
    lambda upstream, logits, *others, location: [logits],
)
