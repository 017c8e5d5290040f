"""Warn when the counter among the gradient accumulators is used as a gradient."""

import popxl

from popxl_torch.engine.ir.notices import warn

COUNTER = "mean_accum_counter"


def warn_if_counter(t: popxl.Tensor, use: str) -> None:
    if COUNTER in t.name and not t.shape:
        warn(f"{COUNTER} is {use}, but it is no gradient. Pass on only the tree's `accum`.")
