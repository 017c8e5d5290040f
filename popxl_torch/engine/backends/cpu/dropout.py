"""Dropout whose mask is a hash of each element's place, so any kernel can draw any part of it."""

import math
import struct
from typing import NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from . import compiled


class Mask(NamedTuple):
    """As `Mask` in vectors.h. An element is dropped if its hash is below the threshold."""

    first_key: int
    second_key: int
    threshold: int
    factor: float

    @classmethod
    def of(cls, seed: Tensor, rate: float) -> "Mask":
        high, low = seed.tolist()
        first, second = (mix(*words) - 2**31 for words in ((low, high), (high, ~low)))
        return cls(first, second, min(round(rate * 2**32), 2**32 - 1) - 2**31, 1 / (1 - rate))

    def packed(self) -> bytes:
        return struct.pack("qqqd", *self)

    def dropped(self, shape: Sequence[int], device: torch.device) -> Tensor:
        x = torch.arange(math.prod(shape), dtype=torch.int32, device=device).add_(self.first_key)
        for shift, multiplier, key in (
            (16, 0x05EBCA6B, self.second_key),
            (13, 0x42B2AE35, 0),
            (16, 0x27D4EB2F, 0),
        ):
            unsigned = (x >> shift).bitwise_and_(2 ** (32 - shift) - 1)
            x.bitwise_xor_(unsigned).mul_(multiplier).add_(key)
        return (x < self.threshold).view(tuple(shape))


def mix(high: int, low: int) -> int:
    """Two words into one, with SplitMix64's constants."""
    state = (high << 32 | low & 0xFFFFFFFF) + 0x9E3779B97F4A7C15
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state &= 2**64 - 1
        state = (state ^ state >> shift) * multiplier
    return state >> 32 & 0xFFFFFFFF


def dropout(
    t: Tensor, seed: Tensor, p: float, mask_shape: Optional[Sequence[int]] = None
) -> Tensor:
    mask, shape = Mask.of(seed, p), t.shape if mask_shape is None else tuple(mask_shape)
    kernel = compiled.kernel("rows", "dropout") if t.is_cpu and shape == t.shape else None
    if kernel is None or t.dtype is torch.float64:
        return t.masked_fill(mask.dropped(shape, t.device), 0).mul_(mask.factor)
    wide = t.float().contiguous()
    out = torch.empty_like(wide)
    kernel(wide, out, mask.packed(), wide.numel())
    return out.to(t.dtype)
