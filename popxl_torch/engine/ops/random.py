"""Random ops. Their only state is the seed operand: two 32-bit words."""

import math
from typing import NamedTuple, Optional, Sequence

import torch
from torch import Tensor

from ..ir.graph import Op, Spec
from .specs import floating, like_first


class Mask(NamedTuple):
    """A dropout mask: an element is dropped if the hash of its index is below the threshold.

    Any kernel can therefore draw any part of it.
    """

    first_key: int
    second_key: int
    threshold: int
    factor: float

    @classmethod
    def of(cls, seed: Tensor, rate: float) -> "Mask":
        high, low = seed.tolist()
        first, second = (mix(*words) - 2**31 for words in ((low, high), (high, ~low)))
        return cls(first, second, min(round(rate * 2**32), 2**32 - 1) - 2**31, 1 / (1 - rate))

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
    """Hash two words into one, with SplitMix64's constants."""
    state = (high << 32 | low & 0xFFFFFFFF) + 0x9E3779B97F4A7C15
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state &= 2**64 - 1
        state = (state ^ state >> shift) * multiplier
    return state >> 32 & 0xFFFFFFFF


def dropout(
    t: Tensor, seed: Tensor, p: float, mask_shape: Optional[Sequence[int]] = None
) -> Tensor:
    mask, shape = Mask.of(seed, p), t.shape if mask_shape is None else mask_shape
    return t.masked_fill(mask.dropped(shape, t.device), 0).mul_(mask.factor)


def _generator(seed: Tensor, device: torch.device) -> torch.Generator:
    # PyTorch's CPU generator reads only 32 bits of its seed, so both words are mixed into those.
    high, low = seed.tolist()
    return torch.Generator(device).manual_seed(mix(low, high))


def _child(seed: Tensor, index: Tensor) -> Tensor:
    high, low = seed.tolist()
    return seed.new_tensor([high, mix(high, low + int(index))])


def _uniform(seed: Tensor, spec: Spec, low: float, high: float) -> Tensor:
    draws = torch.empty(spec.shape, dtype=spec.dtype.storage, device=seed.device)
    return draws.uniform_(low, high, generator=_generator(seed, seed.device))


def _normal(seed: Tensor, spec: Spec, mean: float, std: float) -> Tensor:
    draws = torch.empty(spec.shape, dtype=spec.dtype.storage, device=seed.device)
    return draws.normal_(mean, std, generator=_generator(seed, seed.device))


CHILD_SEED = Op("split_random_seed", _child, infer=like_first, host_operands=(1,))
DROPOUT: Op = Op(
    "dropout",
    dropout,
    lambda tape, node, grad: (tape(DROPOUT, grad, node.inputs[1], **node.attrs),),
    floating,
    host_operands=(1,),
)
UNIFORM = Op("random_uniform", _uniform, infer=lambda seed, spec, **attrs: floating(spec))
NORMAL = Op("random_normal", _normal, infer=lambda seed, spec, **attrs: floating(spec))
