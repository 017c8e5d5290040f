"""Arithmetic, activations, comparisons and casts."""

from dataclasses import replace
from typing import Any, Callable, List, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, ProgramError, Result, Spec, Value
from .specs import (
    broadcast_shapes,
    elementwise,
    floating,
    like_first,
    of_numbers,
    predicate,
    shared_meta_shape,
)


def _op(name: str, run: Callable[..., Tensor], gradient: Any = Flow.PYTORCH) -> Op:
    return Op(name, run, gradient, elementwise)


def _number_op(name: str, run: Callable[..., Tensor], gradient: Any = Flow.PYTORCH) -> Op:
    return Op(name, run, gradient, of_numbers(elementwise))


def _float_op(name: str, run: Callable[..., Tensor], gradient: Any = Flow.PYTORCH) -> Op:
    return Op(name, run, gradient, floating)


def _increment_mod(t: Tensor, step: float, modulus: float) -> Tensor:
    return ((dtypes.widened(t) + step) % modulus).to(t.dtype)


def _scaled_add(x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (a * dtypes.widened(x) + b * dtypes.widened(y)).to(x.dtype)


def _scaled_add_specs(x: Spec, y: Spec, a: Spec, b: Spec) -> List[Spec]:
    if broadcast_shapes(x.shape, y.shape, a.shape, b.shape) != x.shape:
        raise ProgramError(f"scaled_add gives a result like {x}, unlike {y} times {b}.")
    return [replace(x, meta_shape=shared_meta_shape(x, y))]


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return a / b if a.is_floating_point() else torch.div(a, b, rounding_mode="trunc")


def _mul_gradient(tape: Any, node: Node, grad: Value) -> Tuple[Value, Value]:
    a, b = node.inputs
    return tape(MUL, grad, b), tape(MUL, grad, a)


ADD = _op("add", torch.add, lambda tape, node, grad: (grad, grad))
SUB = _number_op("sub", torch.sub, lambda tape, node, grad: (grad, tape(NEGATE, grad)))
MUL = _op("mul", torch.mul, _mul_gradient)
DIV = _number_op("div", _divide)
FMOD = _number_op("fmod", torch.fmod)
POW = _number_op("pow", torch.pow)
MAXIMUM = _op("maximum", torch.maximum)
NEGATE: Op = _number_op("negate", torch.neg, lambda tape, node, grad: (tape(NEGATE, grad),))
ABS = _number_op("abs", torch.abs)
SIGN = _op("sign", torch.sign)
FLOOR = _number_op("floor", torch.floor)
CEIL = _number_op("ceil", torch.ceil)
CLIP = _op("clip", lambda t, low, high: dtypes.widened(t).clamp(low, high).to(t.dtype))
SQRT = _op("sqrt", lambda t: dtypes.widened(t).sqrt().to(t.dtype))
EXP = _float_op("exp", torch.exp, lambda tape, node, grad: (tape(MUL, grad, node.outputs[0]),))
LOG = _float_op("log", torch.log, lambda tape, node, grad: (tape(DIV, grad, node.inputs[0]),))
LOG2 = _float_op("log2", torch.log2)
SIN = _float_op("sin", torch.sin)
COS = _float_op("cos", torch.cos)
TANH = _float_op("tanh", torch.tanh)
RELU = _number_op("relu", torch.relu)
SWISH = _float_op("swish", F.silu)
INCREMENT_MOD = _op("increment_mod", _increment_mod, Flow.STOPS)
SCALED_ADD = Op("scaled_add", _scaled_add, infer=_scaled_add_specs)

GELU_GRADIENT = _op("gelu_gradient", torch.ops.aten.gelu_backward.default, Flow.REFUSED)
GELU = _float_op(
    "gelu",
    F.gelu,
    lambda tape, node, grad: (tape(GELU_GRADIENT, grad, node.inputs[0], **node.attrs),),
)

EQUAL = Op("equal", torch.eq, Flow.REFUSED, predicate)
GREATER = Op("greater", torch.gt, Flow.REFUSED, predicate)
AND = Op("logical_and", torch.logical_and, Flow.REFUSED, predicate)
OR = Op("logical_or", torch.logical_or, Flow.REFUSED, predicate)
NOT = Op("logical_not", torch.logical_not, Flow.REFUSED, predicate)
ISFINITE = Op("isfinite", torch.isfinite, Flow.REFUSED, predicate)
ISINF = Op("isinf", torch.isinf, Flow.REFUSED, predicate)
ISNAN = Op("isnan", torch.isnan, Flow.REFUSED, predicate)


def _where_specs(condition: Spec, a: Spec, b: Spec) -> List[Spec]:
    (spec,) = elementwise(a, b)
    shape = broadcast_shapes(condition.shape, spec.shape)
    return [Spec(shape, spec.dtype, shared_meta_shape(condition, spec))]


def _where_gradient(tape: Any, node: Node, grad: Value) -> List[Optional[Value]]:
    condition, zero = node.inputs[0], tape.zeros(Spec((), grad.dtype))
    return [None, tape(WHERE, condition, grad, zero), tape(WHERE, condition, zero, grad)]


WHERE = Op("where", torch.where, _where_gradient, _where_specs)


def _cast_gradient(tape: Any, node: Node, grad: Value) -> List[Optional[Value]]:
    source = node.inputs[0].dtype
    return [tape(CAST, grad, to=source) if source.is_floating_point else None]


CAST = Op(
    "cast",
    lambda t, to: t.to(to.storage, copy=True),
    _cast_gradient,
    lambda t, to: [replace(t, dtype=to)],
)
IDENTITY = Op("identity", lambda t: t, lambda tape, node, grad: (grad,), like_first, Result.VIEW)
DETACH = Op("detach", lambda t: t, Flow.STOPS, like_first, Result.VIEW)

#: These unsigned types are held in wider ones, so some results must be wrapped by hand.
UNSIGNED_MASKS = {dtypes.uint16: 0xFFFF, dtypes.uint32: 0xFFFFFFFF}
WRAP = _op("wrap", lambda t, mask: t & mask, Flow.STOPS)
