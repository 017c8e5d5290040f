"""Products with a matrix of 4-bit or 8-bit codes.

An output's weights lie in groups of 64, and each weight is `code * scale + offset`. The codes are
uint8 (outputs, groups, 64), or int16 (outputs, groups, 16) with four in a word and the first in its
top bits, as the addons' LinearGQ has them. Scales and offsets are float16 (outputs, groups, 1).
"""

from typing import Optional

import torch
from torch import Tensor

from . import compiled
from .matmul import matmul

GROUP = 64
_DECODED_AT_ONCE = 1 << 20  # weights


def decode(codes: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
    """The (outputs, inputs) matrix, in float32."""
    if codes.dtype is torch.int16:
        codes = torch.stack([(codes >> shift) & 15 for shift in (12, 8, 4, 0)], -1).flatten(2)
    return codes.float().mul_(scales).add_(offsets).flatten(1)


def multiply(
    x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, bias: Optional[Tensor] = None
) -> Tensor:
    kernel = compiled.kernel("quantized") if x.is_cpu else None
    if kernel is None:
        return _multiply_decoded(x, codes, scales, offsets, bias)
    if x.dtype is not torch.float32:
        wide_bias = None if bias is None else bias.float()
        return multiply(x.float(), codes, scales, offsets, wide_bias).to(x.dtype)
    rows, (width, groups, words) = x.shape[0], codes.shape
    operands = [t if t is None else t.contiguous() for t in (x, codes, scales, offsets, bias)]
    out = x.new_empty((rows, width))
    kernel(*operands, out, torch.empty_like(x), rows, groups, width, 8 if words == GROUP else 4)
    return out


def _multiply_decoded(
    x: Tensor, codes: Tensor, scales: Tensor, offsets: Tensor, bias: Optional[Tensor]
) -> Tensor:
    """A few outputs at a time, so that their float32 weights stay in the cache."""
    step = max(1, _DECODED_AT_ONCE * (1 if x.is_cpu else 64) // x.shape[1])
    pieces = zip(codes.split(step), scales.split(step), offsets.split(step))
    out = torch.cat([matmul(x, decode(*piece).T, None, torch.float32) for piece in pieces], 1)
    return (out if bias is None else out + bias).to(x.dtype)
