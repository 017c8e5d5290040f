"""Products with a matrix of 4-bit or 8-bit codes.

An output's weights lie in groups of 64, and each weight is `code * scale + offset`. The codes are
uint8 (outputs, groups, 64), or int16 (outputs, groups, 16) with four in a word and the first in its
top bits, as the addons' LinearGQ has them. Scales and offsets are float16 (outputs, groups, 1).
"""

from typing import Any, List, Optional

import torch
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, ProgramError, Spec, Value
from .products import MATMUL

GROUP = 64
_DECODED_AT_ONCE = 1 << 20  # weights


def decode(
    codes: Tensor, scales: Tensor, offsets: Tensor, to: dtypes.dtype = dtypes.float32
) -> Tensor:
    """Return the (outputs, inputs) matrix."""
    if codes.dtype is torch.int16:
        codes = torch.stack([(codes >> shift) & 15 for shift in (12, 8, 4, 0)], -1).flatten(2)
    return codes.float().mul_(scales).add_(offsets).flatten(1).to(to.storage)


def _multiply(
    x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, bias: Optional[Tensor] = None
) -> Tensor:
    """Decode a few outputs at a time, so that their float32 weights stay in the cache."""
    step = max(1, _DECODED_AT_ONCE * (1 if x.is_cpu else 64) // x.shape[1])
    pieces = zip(codes.split(step), scales.split(step), offsets.split(step))
    out = torch.cat([x.float() @ decode(*piece).T for piece in pieces], 1)
    return (out if bias is None else out + bias).to(x.dtype)


def _decoded_specs(codes: Spec, scales: Spec, offsets: Spec, to: dtypes.dtype) -> List[Spec]:
    words = {dtypes.uint8: GROUP, dtypes.int16: GROUP // 4}.get(codes.dtype)
    factors = Spec((*codes.shape[:2], 1), dtypes.float16)
    if codes.shape[2:] != (words,) or scales != factors or offsets != factors:
        raise ProgramError(f"{codes}, {scales} and {offsets} do not make a quantised matrix.")
    return [Spec((codes.shape[0], codes.shape[1] * GROUP), to)]


def _quantized_product_specs(x: Spec, *others: Spec) -> List[Spec]:
    ((outputs, inputs),) = (
        spec.shape for spec in _decoded_specs(others[0], others[1], others[2], x.dtype)
    )
    if x.shape[1:] != (inputs,) or any(bias != Spec((outputs,), x.dtype) for bias in others[3:]):
        raise ProgramError(f"{x} and its bias do not fit a matrix of {inputs} by {outputs}.")
    return [Spec((x.shape[0], outputs), x.dtype)]


def _input_gradient(tape: Any, node: Node, grad: Value) -> List[Optional[Value]]:
    """Decode the matrix again, so that only its codes last from the forward pass to this one."""
    x, *matrix = node.inputs[:4]
    if any(map(tape.needs, matrix)):
        raise ProgramError("The codes, scales and offsets of a quantised matrix have no gradient.")
    of_x = tape(MATMUL, grad, tape(DEQUANTIZE, *matrix, to=x.dtype), to=x.dtype)
    return [of_x, None, None, None, grad]


DEQUANTIZE = Op("dequantize", decode, Flow.REFUSED, _decoded_specs, fast_only=True)
QUANTIZED_MATMUL = Op(
    "quantized_matmul", _multiply, _input_gradient, _quantized_product_specs, fast_only=True
)
