"""Losses. Classes lie along the last axis, and each row of them has one label."""

import math
from typing import Optional, Tuple, Union

from popxl_torch.engine.ir.graph import ProgramError
from popxl_torch.engine.ops import losses as engine
from popxl_torch.engine.ops.specs import floating

from .. import dtypes
from ..tensor import Tensor, _as_tensor, _local_value
from ._indexing import _require_integers
from ._record import apply, apply_many


def _check(probs: Tensor, labels: Tensor, reduction: str) -> None:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction is 'mean', 'sum' or 'none', not {reduction!r}.")
    floating(_local_value(probs).spec)
    if not probs.shape or _require_integers(labels).nelms != math.prod(probs.shape[:-1]):
        raise ProgramError(f"{labels!r} is not one label for each row of {probs!r}.")


def nll_loss(
    probs: Tensor,
    labels: Tensor,
    ignore_index: Optional[int] = None,
    reduction: str = "mean",
    log_prob: bool = False,
) -> Tensor:
    """Return the negative log-likelihood. It takes probabilities, unless `log_prob` is set."""
    _check(probs, labels, reduction)
    if labels.shape != probs.shape[:-1]:
        raise ProgramError(f"Reshape {labels!r} to {probs.shape[:-1]}, the rows of {probs!r}.")
    return apply(
        engine.NLL, probs, labels, ignore_index=ignore_index, reduction=reduction, log_prob=log_prob
    )


def nll_loss_with_softmax_grad(
    probs: Tensor,
    labels: Tensor,
    loss_grad: Union[float, Tensor] = 1,
    ignore_index: Optional[int] = None,
    reduction: str = "mean",
) -> Tuple[Tensor, Tensor]:
    """Return the loss, and `loss_grad` times its gradient by the logits behind `probs`.

    The labels may have any shape, which a loss that is not reduced takes too.
    """
    _check(probs, labels, reduction)
    upstream = _as_tensor(loss_grad, dtypes.float32)
    if upstream.nelms == 1:
        upstream = upstream.reshape(())
    elif (reduction, upstream.shape) != ("none", labels.shape):
        raise ProgramError(f"loss_grad must have the loss's shape, unlike {upstream!r}.")
    operands = probs, labels, upstream
    loss, gradient = apply_many(
        engine.NLL_WITH_GRADIENT, *operands, ignore_index=ignore_index, reduction=reduction
    )
    return loss, gradient
