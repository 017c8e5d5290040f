"""Fast mode's own ops. Only these use data-dependent shapes inside."""

from typing import Any, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ..backends.cpu import adamw, attention, cache, head, quantized
from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, ProgramError, Spec, Value


def _attention_specs(q: Spec, k: Spec, v: Spec, *others: Spec, **attrs: Any) -> List[Spec]:
    batch, length, heads, features = q.shape
    shapes = (k.shape, *(segments.shape for segments in others[:2]))
    expected = ((batch, k.shape[1], heads, features), (batch, length), k.shape[:2])
    if k != v or shapes != expected or (attrs["causal"] and k != q):
        raise ProgramError(f"{q}, {k}, {v} and segments of {shapes[1:]} do not fit together.")
    return [q, Spec((2, batch, heads, length), dtypes.float32)]


_ATTENTION_GRADIENTS = Op(
    "attention_gradients",
    attention.attend_backward,
    Flow.REFUSED,
    lambda grad, statistics, *operands, **attrs: operands[:3],
    steered_by=(7, 8, 9),
    fast_only=True,
)
ATTENTION = Op(
    "attention",
    attention.attend,
    lambda tape, node, grad, _: tape(
        _ATTENTION_GRADIENTS, grad, node.outputs[1], *node.inputs, **node.attrs
    ),
    _attention_specs,
    steered_by=(5, 6, 7),
    fast_only=True,
)


def _check_cache(held: Sequence[Spec], new: Sequence[Spec], places: Sequence[Spec]) -> None:
    """A C kernel trusts these. `places` is the slots, the positions, and any window and scale."""
    (batch, length), keys = new[0].shape[:2], held[0]
    expected = [
        *[keys] * len(held),
        *[Spec((batch, length, *keys.shape[2:]), keys.dtype)] * len(new),
        *(Spec(shape, dtypes.int32) for shape in ((batch,), (batch, length), ())),
        Spec((), dtypes.float32),
    ]
    for given, wanted in zip([*held, *new, *places], expected):
        if given != wanted:
            raise ProgramError(f"A cache of {keys} goes with {wanted}, not with {given}.")


def _written_specs(*operands: Spec) -> Sequence[Spec]:
    _check_cache(operands[:2], operands[2:4], operands[4:])
    return operands[:2]


def _read_specs(*operands: Spec) -> Sequence[Spec]:
    _check_cache(operands[1:3], operands[:1], operands[3:])
    return operands[:1]


WRITE_CACHE = Op(
    "write_cache",
    cache.write,
    Flow.REFUSED,
    _written_specs,
    mutates=2,
    steered_by=(4, 5),
    fast_only=True,
)
READ_CACHE = Op(
    "read_cache", cache.read, Flow.REFUSED, _read_specs, steered_by=(3, 4, 5, 6), fast_only=True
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
    if x.shape[1:] != (inputs,) or any(bias != Spec((outputs,), x.dtype) for bias in others[3:]):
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
