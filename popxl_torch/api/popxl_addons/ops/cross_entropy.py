"""The cross-entropy of logits that one replica holds whole."""

from typing import Optional, Tuple, Union

import popxl
from popxl import ops


def cross_entropy(
    x: popxl.Tensor,
    labels: popxl.Tensor,
    ignore_index: Optional[int] = None,
    reduction: str = "mean",
) -> popxl.Tensor:
    """The classes lie along the last axis."""
    return ops.nll_loss(ops.softmax(x, -1), labels, ignore_index, reduction)


def cross_entropy_with_grad(
    x: popxl.Tensor,
    labels: popxl.Tensor,
    loss_scaling: Union[float, popxl.Tensor] = 1,
    ignore_index: Optional[int] = None,
    reduction: str = "mean",
) -> Tuple[popxl.Tensor, popxl.Tensor]:
    """The loss, and `loss_scaling` times its gradient with respect to `x`."""
    probabilities = ops.softmax(x, -1)
    return ops.nll_loss_with_softmax_grad(
        probabilities, labels, loss_scaling, ignore_index, reduction
    )
