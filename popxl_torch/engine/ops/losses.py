"""The negative log-likelihood of class probabilities, which lie along the last axis."""

from typing import List, Optional, Tuple

import torch
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Op, Spec


def _weights(labels: Tensor, ignore_index: Optional[int], reduction: str) -> Tensor:
    """Return the weight of each label's loss. A mean over no labels is 0."""
    counted = torch.ones_like(labels) if ignore_index is None else labels.long() != ignore_index
    return counted / counted.sum().clamp(min=1) if reduction == "mean" else counted.float()


def _loss(
    probs: Tensor, labels: Tensor, ignore_index: Optional[int], reduction: str, log_prob: bool
) -> Tensor:
    weights = _weights(labels, ignore_index, reduction)
    classes = labels.long().clamp(0, probs.shape[-1] - 1)
    picked = dtypes.widened(probs.gather(-1, classes[..., None])[..., 0])
    # A label out of range reads undefined memory. An ignored one must not even meet log(0).
    picked = picked.masked_fill(classes != labels, float("nan")).masked_fill(weights == 0, 1)
    losses = -(picked if log_prob else picked.log()) * weights
    return (losses if reduction == "none" else losses.sum()).to(probs.dtype)


def _loss_specs(probs: Spec, labels: Spec, reduction: str, **attrs: object) -> List[Spec]:
    return [Spec(labels.shape if reduction == "none" else (), probs.dtype)]


def _loss_and_gradient(
    probs: Tensor, labels: Tensor, upstream: Tensor, ignore_index: Optional[int], reduction: str
) -> Tuple[Tensor, Tensor]:
    weights = _weights(labels, ignore_index, reduction) * dtypes.widened(upstream)
    rows = probs.reshape(*labels.shape, probs.shape[-1])
    wanted = labels.long()[..., None] == torch.arange(probs.shape[-1], device=probs.device)
    gradient = (dtypes.widened(rows) - wanted.float()) * weights[..., None]
    loss = _loss(rows, labels, ignore_index, reduction, False)
    return loss, gradient.reshape(probs.shape).to(probs.dtype)


NLL = Op("nll_loss", _loss, Flow.PYTORCH, _loss_specs)
#: The second result is the gradient of the logits whose softmax `probs` is.
NLL_WITH_GRADIENT = Op(
    "nll_loss_with_softmax_grad",
    _loss_and_gradient,
    infer=lambda probs, labels, upstream, **attrs: [*_loss_specs(probs, labels, **attrs), probs],
)
