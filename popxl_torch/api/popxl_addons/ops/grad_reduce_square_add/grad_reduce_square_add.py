"""One gradient's share of the global norm."""

import popxl
from popxl import ops


def grad_reduce_square_add(t: popxl.Tensor, loss_scaling: float) -> popxl.Tensor:
    """This replica's float32 sum of squares, with the loss scaling removed. Has no gradient."""
    if t.dtype != popxl.float32:
        t = ops.cast(t, popxl.float32)
    return (ops.sumsquare(t) / float(loss_scaling) ** 2).detach()
