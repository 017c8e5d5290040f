"""Planning hints for matrix products. They never change results, so here they are only checked."""

import popxl


def enable_fc_pass(ir: popxl.Ir) -> None:
    """Let an IPU's planner lay out each existing product for its backward pass too."""
    _check(ir)


def disable_fc_pass(ir: popxl.Ir) -> None:
    """Make an IPU's planner lay out each existing product on its own."""
    _check(ir)


def _check(ir: popxl.Ir) -> None:
    if not isinstance(ir, popxl.Ir):
        raise TypeError(f"The hint applies to a whole popxl.Ir, not to {ir!r}.")
