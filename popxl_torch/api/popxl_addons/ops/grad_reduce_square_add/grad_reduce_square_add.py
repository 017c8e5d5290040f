"""One gradient's share of the global norm."""

import popxl
from popxl import ops
from popxl_addons._accumulation import warn_if_counter


def grad_reduce_square_add(t: popxl.Tensor, loss_scaling: float) -> popxl.Tensor:
    """This replica's float32 sum of squares, with the loss scaling removed. Has no gradient."""
    warn_if_counter(t, "added to a norm")
    if t.dtype != popxl.float32:
        t = ops.cast(t, popxl.float32)
    return (ops.sumsquare(t) / float(loss_scaling) ** 2).detach()
