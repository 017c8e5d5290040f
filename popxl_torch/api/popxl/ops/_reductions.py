"""Reductions, normalisations and matrix products."""

from typing import Any, Callable, Iterable, Optional, Union

import torch

from popxl_torch.engine.graph import Op, ProgramError
from popxl_torch.engine.ops import reductions as engine
from popxl_torch.engine.ops.products import MATMUL
from popxl_torch.engine.ops.specs import require_one_dtype
from popxl_torch.engine.ops.updates import SQUARE_SUM

from .. import dtypes
from ..context import get_ir
from ..tensor import Tensor, _local_value
from ._record import apply, as_list, axis_of
from ._shaping import squeeze


def _reduction(op: Op) -> Callable[..., Tensor]:
    def reduce(
        t: Tensor, axis: Union[int, Iterable[int], None] = None, keepdims: bool = False
    ) -> Tensor:
        axes = range(len(_local_value(t).shape)) if axis is None else as_list(axis)
        return apply(op, t, axes=tuple(axis_of(t, a) for a in axes), keepdims=keepdims)

    return reduce


sum = _reduction(engine.SUM)
mean = _reduction(engine.MEAN)
max = _reduction(engine.MAX)
min = _reduction(engine.MIN)
logsumexp = _reduction(engine.LOGSUMEXP)
sumsquare = _reduction(engine.SUMSQUARE)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return apply(engine.ARG_EXTREME, t, find=torch.argmax, axis=axis_of(t, dim), keepdims=keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return apply(engine.ARG_EXTREME, t, find=torch.argmin, axis=axis_of(t, dim), keepdims=keepdim)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    return apply(engine.CUMSUM, t, axis=axis_of(t, dim))


def lamb_square(t: Tensor) -> Tensor:
    return apply(SQUARE_SUM, t)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Over all axes from `axis` onward together, unlike PyTorch's."""
    return apply(engine.SOFTMAX, t, axis=axis_of(t, axis))


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    require_one_dtype(*(_local_value(operand).spec for operand in (t, weight, bias)))
    if t.rank < 2 or not weight.shape == bias.shape == t.shape[1:2] or t.shape[1] % num_groups:
        raise ProgramError(
            f"A norm's weight and bias follow axis 1, which its {num_groups} group(s) must divide; "
            f"it was given {t!r}, {weight!r} and {bias!r}."
        )
    if t.rank == 2 and num_groups == 1:
        return apply(engine.LAYER_NORM, t, weight, bias, eps=eps)
    return apply(engine.GROUP_NORM, t, weight, bias, groups=num_groups, eps=eps)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Over everything but axis 0, so pass (tokens, hidden)."""
    return group_norm(t, weight, bias, 1, eps)


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: Optional[float] = None,
    output_type: Optional[dtypes.dtype] = None,
    partials_type: Any = None,
) -> Tensor:
    partials = get_ir()._pb_ir.getSessionOptions().partialsTypeMatMuls
    if partials not in ("", "half", "float"):
        raise ValueError(f"partialsTypeMatMuls is 'half' or 'float', not {partials!r}.")
    if not _local_value(lhs).shape or not _local_value(rhs).shape:
        raise ProgramError(f"matmul takes no scalars, but was given {lhs!r} and {rhs!r}.")
    product = apply(
        MATMUL,
        lhs.reshape((1, -1)) if lhs.rank == 1 else lhs,
        rhs.reshape((-1, 1)) if rhs.rank == 1 else rhs,
        to=output_type or lhs.dtype,
    )
    added = [axis for axis, t in ((-2, lhs), (-1, rhs)) if t.rank == 1]
    return squeeze(product, added) if added else product
