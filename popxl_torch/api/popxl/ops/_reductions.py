"""Reductions, normalisations and matrix products."""

import math
from typing import Any, Callable, Iterable, Optional, Union

import torch

from popxl_torch.engine.ir.graph import Op, ProgramError
from popxl_torch.engine.ir.notices import warn
from popxl_torch.engine.ops import reductions as engine
from popxl_torch.engine.ops.products import MATMUL
from popxl_torch.engine.ops.specs import require_one_dtype
from popxl_torch.engine.ops.updates import SQUARE_SUM

from .. import dtypes
from ..context import get_ir
from ..tensor import Tensor, _local_value
from ..utils import _as_dtype
from ._record import apply, as_list, axis_of, check_memory_proportion, uncompilable
from ._shaping import squeeze

_AS_TOKENS = "To normalise the last axis, reshape to (tokens, hidden) first."


def _reduction(op: Op) -> Callable[..., Tensor]:
    def reduce(
        t: Tensor, axis: Union[int, Iterable[int], None] = None, keepdims: bool = False
    ) -> Tensor:
        given = range(len(_local_value(t).shape)) if axis is None else as_list(axis)
        axes = tuple(axis_of(t, a) for a in given)
        if len(set(axes)) < len(axes):
            raise ValueError(f"The axes {axis} name one axis twice.")
        return apply(op, t, axes=axes, keepdims=bool(keepdims))

    return reduce


sum = _reduction(engine.SUM)
mean = _reduction(engine.MEAN)
max = _reduction(engine.MAX)
min = _reduction(engine.MIN)
logsumexp = _reduction(engine.LOGSUMEXP)
sumsquare = _reduction(engine.SUMSQUARE)
l1 = _reduction(engine.L1)
l2 = _reduction(engine.L2)
logsum = _reduction(engine.LOGSUM)
median = _reduction(engine.MEDIAN)
prod = _reduction(engine.PROD)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return apply(engine.ARG_EXTREME, t, find=torch.argmax, axis=axis_of(t, dim), keepdims=keepdim)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    return apply(engine.ARG_EXTREME, t, find=torch.argmin, axis=axis_of(t, dim), keepdims=keepdim)


def cumsum(t: Tensor, dim: int = 0) -> Tensor:
    return apply(engine.CUMSUM, t, axis=axis_of(t, dim))


def lamb_square(t: Tensor) -> Tensor:
    return apply(SQUARE_SUM, t)


def softmax(t: Tensor, axis: int) -> Tensor:
    """Normalise over all axes from `axis` onward together, unlike PyTorch's softmax."""
    axis = axis_of(t, axis)
    if math.prod(t.shape[axis + 1 :]) > 1:
        warn(
            f"softmax normalises axes {axis} to {t.rank - 1} of {t!r} together, unlike PyTorch's. "
            "For one axis, transpose it to the end; for all of them, reshape them into one."
        )
    return apply(engine.SOFTMAX, t, axis=axis)


def group_norm(
    t: Tensor, weight: Tensor, bias: Tensor, num_groups: int, eps: float = 1e-5
) -> Tensor:
    require_one_dtype(*(_local_value(operand).spec for operand in (t, weight, bias)))
    if t.rank < 2 or not weight.shape == bias.shape == t.shape[1:2]:
        raise ProgramError(
            f"A norm's weight and bias follow axis 1, but it was given {t!r}, {weight!r} and "
            f"{bias!r}. {_AS_TOKENS}"
        )
    if num_groups < 1 or t.shape[1] % num_groups:
        raise ProgramError(f"Axis 1 of {t!r} does not divide into {num_groups} groups.")
    if t.rank == 2 and num_groups == 1:
        return apply(engine.LAYER_NORM, t, weight, bias, eps=eps)
    return apply(engine.GROUP_NORM, t, weight, bias, groups=num_groups, eps=eps)


def layer_norm(t: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Normalise over everything but axis 0, so pass (tokens, hidden)."""
    result = group_norm(t, weight, bias, 1, eps)
    if t.rank > 2:
        warn(f"layer_norm spans all axes of {t!r} but the first, and scales axis 1. {_AS_TOKENS}")
    return result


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
    if partials_type not in (None, dtypes.float16, dtypes.float32, "half", "float"):
        raise ValueError(f"partials_type is popxl.float16 or float32, not {partials_type!r}.")
    check_memory_proportion(available_memory_proportion)
    if not _local_value(lhs).shape or not _local_value(rhs).shape:
        raise ProgramError(f"matmul takes no scalars, but was given {lhs!r} and {rhs!r}.")
    product = apply(
        MATMUL,
        lhs.reshape((1, -1)) if lhs.rank == 1 else lhs,
        rhs.reshape((-1, 1)) if rhs.rank == 1 else rhs,
        to=_as_dtype(output_type or lhs.dtype),
    )
    if lhs.dtype is not rhs.dtype:
        given = f"{lhs.dtype.name} and {rhs.dtype.name}"
        uncompilable(product, f"PopXL never promotes: cast one of {given} with ops.cast.")
    added = [axis for axis, t in ((-2, lhs), (-1, rhs)) if t.rank == 1]
    return squeeze(product, added) if added else product
