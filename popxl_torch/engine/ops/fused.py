"""Fast mode's own ops. Only these use data-dependent shapes inside."""

from typing import Any, List, Optional, Tuple

import torch
from torch import Tensor

from .. import dtypes
from ..graph import Flow, Node, Op, ProgramError, Spec, Value
from ..kernels import adamw, attention, head, quantized


def _attention_specs(q: Spec, *others: Spec) -> List[Spec]:
    batch, length, heads, _ = q.shape
    return [q, Spec((batch, heads, length), dtypes.float32)]


_ATTENTION_GRADIENTS = Op(
    "attention_gradients",
    attention.attend_backward,
    Flow.REFUSED,
    lambda grad, out, log_totals, *operands: operands[:3],
    steered_by=(7, 8),
    fast_only=True,
)
ATTENTION = Op(
    "attention",
    attention.attend,
    lambda tape, node, grad, _: tape(_ATTENTION_GRADIENTS, grad, *node.outputs, *node.inputs),
    _attention_specs,
    steered_by=(4, 5),
    fast_only=True,
)
WRITE_CACHE = Op(
    "write_cache",
    attention.write_cache,
    Flow.REFUSED,
    lambda *operands: operands[:2],
    mutates=2,
    steered_by=(4, 5),
    fast_only=True,
)
READ_CACHE = Op(
    "read_cache",
    attention.read_cache,
    Flow.REFUSED,
    lambda q, *others: [q],
    steered_by=(3, 4, 5, 6),
    fast_only=True,
)


def _head_gradients(*operands: Tensor, classes: int) -> Tuple[Tensor, ...]:
    weight = operands[5]
    zeros = weight.new_zeros(weight.shape, dtype=torch.float32)
    weight_grad, *others = head.add_gradients(zeros, *operands, classes=classes)
    return (weight_grad.to(weight.dtype), *others)


def _head_gradient_specs(*operands: Spec, classes: int) -> List[Spec]:
    x, weight = operands[4:6]
    return [weight, x, Spec(weight.shape[:1], weight.dtype)]


def _head_gradient(tape: Any, node: Node, *grads: Value) -> List[Optional[Value]]:
    total, _, kept = node.outputs
    operands, classes = (*grads[:2], total, kept, *node.inputs), node.attrs["classes"]
    if not tape.needs(node.inputs[1]):
        x_grad, bias_grad = tape(_FROZEN_HEAD_GRADIENTS, *operands, classes=classes)
        return [x_grad, None, None, None, bias_grad]
    weight_grad, x_grad, bias_grad = tape(_HEAD_GRADIENTS, *operands, classes=classes)
    return [x_grad, weight_grad, None, None, bias_grad]


def _head_specs(x: Spec, *others: Spec, classes: int, keep: int) -> List[Spec]:
    return [Spec(x.shape[:1], dtypes.float32)] * 2 + [Spec((keep,), x.dtype)]


_HEAD_GRADIENTS = Op(
    "head_gradients",
    _head_gradients,
    Flow.REFUSED,
    _head_gradient_specs,
    adds_into=head.add_gradients,
    steered_by=(6, 7),
    fast_only=True,
)
_FROZEN_HEAD_GRADIENTS = Op(
    "frozen_head_gradients",
    lambda *operands, classes: head.add_gradients(None, *operands, classes=classes)[1:],
    Flow.REFUSED,
    lambda *operands, classes: _head_gradient_specs(*operands, classes=classes)[1:],
    steered_by=(6, 7),
    fast_only=True,
)
HEAD = Op(
    "head_statistics",
    head.statistics,
    _head_gradient,
    _head_specs,
    steered_by=(2, 3),
    fast_only=True,
)
HEAD_SCORES = Op(
    "head_scores",
    head.scores,
    Flow.REFUSED,
    lambda x, *others, classes: [
        Spec(x.shape[:1], dtype) for dtype in (*[dtypes.float32] * 3, dtypes.int32)
    ],
    steered_by=(2, 3),
    fast_only=True,
)


def _decoded_specs(codes: Spec, scales: Spec, offsets: Spec) -> List[Spec]:
    words = {dtypes.uint8: quantized.GROUP, dtypes.int16: quantized.GROUP // 4}.get(codes.dtype)
    factors = Spec((*codes.shape[:2], 1), dtypes.float16)
    if codes.shape[2:] != (words,) or scales != factors or offsets != factors:
        raise ProgramError(f"{codes}, {scales} and {offsets} do not make a quantised matrix.")
    return [Spec((codes.shape[0], codes.shape[1] * quantized.GROUP), dtypes.float32)]


def _quantized_product_specs(x: Spec, *others: Spec) -> List[Spec]:
    ((outputs, inputs),) = (spec.shape for spec in _decoded_specs(*others[:3]))
    if x.shape[1:] != (inputs,) or any(bias.shape != (outputs,) for bias in others[3:]):
        raise ProgramError(f"{x} and its bias do not fit a matrix of {inputs} by {outputs}.")
    return [Spec((x.shape[0], outputs), x.dtype)]


DECODE = Op("dequantize", quantized.decode, Flow.REFUSED, _decoded_specs, fast_only=True)
QUANTIZED_PRODUCT = Op(
    "quantized_matmul", quantized.multiply, Flow.REFUSED, _quantized_product_specs, fast_only=True
)

ADAMW = Op(
    "adamw",
    adamw.step,
    infer=lambda *operands, **attrs: operands[:4],
    mutates=4,
    steered_by=(4,),
    fast_only=True,
)
