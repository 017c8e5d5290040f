"""Arithmetic, activations, comparisons and casts."""

import functools
from typing import Any, Callable, Optional, Union

from popxl_torch.engine.ir.graph import Alias, Op, ProgramError
from popxl_torch.engine.ops import elementwise as engine

from .. import dtypes
from ..tensor import Tensor, _as_tensor, _local_value
from ..utils import _as_dtype
from ._record import apply, overwrite, renamed


def _unary(op: Op, alias: Alias = Alias.NONE, **attrs: Any) -> Callable[[Tensor], Tensor]:
    def unary(t: Tensor) -> Tensor:
        return apply(op, t, alias=alias, **attrs)

    return unary


def _binary(op: Op, alias: Alias = Alias.NONE) -> Callable[[Tensor, Tensor], Tensor]:
    def binary(lhs: Tensor, rhs: Tensor) -> Tensor:
        return apply(op, lhs, rhs, alias=alias)

    return binary


add, add_ = _binary(engine.ADD), _binary(engine.ADD, Alias.WRITE)
sub = _binary(engine.SUB)
mul = _binary(engine.MUL)
div = _binary(engine.DIV)
fmod = _binary(engine.FMOD)
equal = _binary(engine.EQUAL)

abs = _unary(engine.ABS)
ceil = _unary(engine.CEIL)
cos = _unary(engine.COS)
detach, detach_ = _unary(engine.DETACH), _unary(engine.DETACH, Alias.VIEW)
exp, exp_ = _unary(engine.EXP), _unary(engine.EXP, Alias.WRITE)
floor = _unary(engine.FLOOR)
gelu = _unary(engine.GELU, approximate="tanh")
gelu_ = _unary(engine.GELU, Alias.WRITE, approximate="tanh")
geluerf, geluerf_ = _unary(engine.GELU), _unary(engine.GELU, Alias.WRITE)
isfinite = _unary(engine.ISFINITE)
isinf = _unary(engine.ISINF)
isnan = _unary(engine.ISNAN)
log = _unary(engine.LOG)
log2 = _unary(engine.LOG2)
negate = _unary(engine.NEGATE)
relu, relu_ = _unary(engine.RELU), _unary(engine.RELU, Alias.WRITE)
sign = _unary(engine.SIGN)
sin = _unary(engine.SIN)
sqrt = _unary(engine.SQRT)
swish, swish_ = _unary(engine.SWISH), _unary(engine.SWISH, Alias.WRITE)
tanh = _unary(engine.TANH)


def identity(t: Tensor, output_name: Optional[str] = None) -> Tensor:
    return renamed(apply(engine.IDENTITY, t), output_name)


def rename(t: Tensor, output_name: Optional[str] = None) -> Tensor:
    """Return a copy, as `identity` does."""
    return identity(t, output_name)


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    if _as_dtype(data_type) in (dtypes.float8_143, dtypes.float8_152):
        raise TypeError(f"cast cannot give {data_type.name}, which also needs a scale.")
    return apply(engine.CAST, t, to=data_type)


def _as_bool(t: Tensor) -> Tensor:
    return t if _local_value(t).dtype is dtypes.bool else cast(t, dtypes.bool)


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    return apply(engine.AND, _as_bool(lhs), _as_bool(rhs))


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    return apply(engine.OR, _as_bool(lhs), _as_bool(rhs))


def logical_not(t: Tensor) -> Tensor:
    return apply(engine.NOT, _as_bool(t))


def greater(input: Tensor, other: Tensor) -> Tensor:
    return apply(engine.GREATER, input, other)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    return apply(engine.WHERE, _as_bool(condition), lhs, rhs)


def pow(t: Tensor, e: Union[float, Tensor]) -> Tensor:
    """Raise to a power. A Python number as the exponent becomes int32 or float32."""
    exponent = _as_tensor(e)
    if exponent.dtype is not _local_value(t).dtype and not isinstance(e, Tensor):
        raise ProgramError(
            f"The exponent {e!r} is {exponent.dtype.name}, the base is {t.dtype.name}, and PopXL "
            f"never promotes. Write t ** popxl.constant({e!r}, t.dtype)."
        )
    return apply(engine.POW, t, exponent)


def maximum(*ts: Tensor) -> Tensor:
    if not ts:
        raise ValueError("maximum needs at least one tensor.")
    return functools.reduce(_binary(engine.MAXIMUM), ts) if len(ts) > 1 else identity(ts[0])


def clip(t: Tensor, min: float = float("-inf"), max: float = float("inf")) -> Tensor:
    if min > max:
        raise ValueError(f"clip's min, {min}, is above its max, {max}.")
    return apply(engine.CLIP, t, low=min, high=max)


def clamp(t: Tensor, min: float = float("-inf"), max: float = float("inf")) -> Tensor:
    """Another name for `clip`."""
    return clip(t, min, max)


def _modulus(modulus: float) -> float:
    if modulus <= 0:
        raise ValueError(f"A modulus is positive, unlike {modulus}.")
    return modulus


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    return apply(engine.INCREMENT_MOD, t, step=increment, modulus=_modulus(modulus))


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return overwrite(engine.INCREMENT_MOD, t, step=increment, modulus=_modulus(modulus))


def scaled_add(
    X: Tensor, Y: Tensor, a: Union[float, Tensor] = 1.0, b: Union[float, Tensor] = 1.0
) -> Tensor:
    return apply(engine.SCALED_ADD, X, Y, _as_tensor(a), _as_tensor(b))


def scaled_add_(
    X: Tensor, Y: Tensor, a: Union[float, Tensor] = 1.0, b: Union[float, Tensor] = 1.0
) -> Tensor:
    return overwrite(engine.SCALED_ADD, X, Y, _as_tensor(a), _as_tensor(b))
