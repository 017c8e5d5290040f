"""Arithmetic, activations, comparisons and casts."""

import functools
from typing import Any, Callable, Optional, Union

from popxl_torch.engine.graph import Alias, Op
from popxl_torch.engine.ops import elementwise as engine

from .. import dtypes
from ..tensor import Tensor, _as_tensor, _local_value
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
io_tile_copy = _unary(engine.IDENTITY)
isfinite = _unary(engine.ISFINITE)
isinf = _unary(engine.ISINF)
isnan = _unary(engine.ISNAN)
log = _unary(engine.LOG)
negate = _unary(engine.NEGATE)
relu, relu_ = _unary(engine.RELU), _unary(engine.RELU, Alias.WRITE)
sign = _unary(engine.SIGN)
sin = _unary(engine.SIN)
sqrt = _unary(engine.SQRT)
swish, swish_ = _unary(engine.SWISH), _unary(engine.SWISH, Alias.WRITE)
tanh = _unary(engine.TANH)


def identity(t: Tensor, output_name: Optional[str] = None) -> Tensor:
    return renamed(apply(engine.IDENTITY, t), output_name)


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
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
    return apply(engine.POW, t, _as_tensor(e))


def maximum(*ts: Tensor) -> Tensor:
    return functools.reduce(_binary(engine.MAXIMUM), ts)


def clip(t: Tensor, min: float = float("-inf"), max: float = float("inf")) -> Tensor:
    return apply(engine.CLIP, t, low=min, high=max)


def increment_mod(t: Tensor, increment: float, modulus: float) -> Tensor:
    return apply(engine.INCREMENT_MOD, t, step=increment, modulus=modulus)


def increment_mod_(t: Tensor, increment: float, modulus: float) -> Tensor:
    return overwrite(engine.INCREMENT_MOD, t, step=increment, modulus=modulus)


def scaled_add(
    X: Tensor, Y: Tensor, a: Union[float, Tensor] = 1.0, b: Union[float, Tensor] = 1.0
) -> Tensor:
    return apply(engine.SCALED_ADD, X, Y, _as_tensor(a), _as_tensor(b))


def scaled_add_(
    X: Tensor, Y: Tensor, a: Union[float, Tensor] = 1.0, b: Union[float, Tensor] = 1.0
) -> Tensor:
    return overwrite(engine.SCALED_ADD, X, Y, _as_tensor(a), _as_tensor(b))
