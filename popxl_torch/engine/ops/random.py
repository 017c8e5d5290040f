"""Random ops. Their only state is the seed operand: two 32-bit words."""

from typing import Optional

import torch
from torch import Tensor

from ..graph import Op, Shape, Spec
from .specs import floating, like_first


def _hash(high: int, low: int) -> int:
    """Mix two words into one, with SplitMix64's constants."""
    state = (high << 32 | low & 0xFFFFFFFF) + 0x9E3779B97F4A7C15
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state &= 2**64 - 1
        state = (state ^ state >> shift) * multiplier
    return state >> 32 & 0xFFFFFFFF


def _generator(seed: Tensor, device: torch.device) -> torch.Generator:
    # PyTorch's CPU generator reads only 32 bits of its seed, so both words are mixed into those.
    high, low = seed.tolist()
    return torch.Generator(device).manual_seed(_hash(low, high))


def _child(seed: Tensor, index: Tensor) -> Tensor:
    high, low = seed.tolist()
    return seed.new_tensor([high, _hash(high, low + int(index))])


def _dropout(t: Tensor, seed: Tensor, p: float, mask_shape: Optional[Shape] = None) -> Tensor:
    shape = t.shape if mask_shape is None else mask_shape
    dropped = torch.rand(shape, generator=_generator(seed, t.device), device=t.device) < p
    return t.masked_fill(dropped, 0).mul_(1 / (1 - p))


def _uniform(seed: Tensor, spec: Spec, low: float, high: float) -> Tensor:
    draws = torch.empty(spec.shape, dtype=spec.dtype.storage, device=seed.device)
    return draws.uniform_(low, high, generator=_generator(seed, seed.device))


def _normal(seed: Tensor, spec: Spec, mean: float, std: float) -> Tensor:
    draws = torch.empty(spec.shape, dtype=spec.dtype.storage, device=seed.device)
    return draws.normal_(mean, std, generator=_generator(seed, seed.device))


CHILD_SEED = Op("split_random_seed", _child, infer=like_first, steered_by=(1,))
DROPOUT: Op = Op(
    "dropout",
    _dropout,
    lambda tape, node, grad: (tape(DROPOUT, grad, node.inputs[1], **node.attrs),),
    floating,
    steered_by=(1,),
)
UNIFORM = Op("random_uniform", _uniform, infer=lambda seed, spec, **attrs: floating(spec))
NORMAL = Op("random_normal", _normal, infer=lambda seed, spec, **attrs: floating(spec))
