"""A layer norm that exchanges two numbers for each row, and never gathers features."""

from typing import Optional

import popxl
from popxl import ReplicaGrouping, Tensor, ops
from popxl.ops._record import apply
from popxl.ops.collectives import _grouping
from popxl.tensor import _local_value

from popxl_torch.engine.ops.collectives import SUM_BOTH_WAYS_UNCHECKED
from popxl_torch.engine.ops.specs import floating, require_one_dtype


def layer_norm_distributed(
    t: Tensor, w: Tensor, b: Tensor, epsilon: float = 1e-5, group: Optional[ReplicaGrouping] = None
) -> Tensor:
    """Normalise each row of `(rows, features)` over the features of the whole group.

    `w` and `b` scale and shift this replica's features.
    """
    specs = [_local_value(operand).spec for operand in (t, w, b)]
    if t.rank != 2 or not w.shape == b.shape == t.shape[1:]:
        raise AssertionError(
            f"Expected (rows, features), and a weight and bias of (features,), not {t!r}, {w!r} "
            f"and {b!r}."
        )
    require_one_dtype(*specs)
    floating(*specs)
    grouping = _grouping(group)

    def mean(x: Tensor) -> Tensor:
        # Every member's result depends on it, so its gradient is summed too.
        total = apply(SUM_BOTH_WAYS_UNCHECKED, ops.sum(x, 1, keepdims=True), group=grouping)
        return total / (t.shape[1] * grouping.size)

    rows, weight, bias = (ops.cast(operand, popxl.float32) for operand in (t, w, b))
    centred = rows - mean(rows)
    normalised = centred / ops.sqrt(mean(centred * centred) + epsilon)
    return ops.cast(normalised * weight + bias, t.dtype)
