"""Random ops. Their only state is the seed operand: two 32-bit words."""

import torch
from torch import Tensor

from ..backends.cpu.dropout import dropout, mix
from ..ir.graph import Op, Spec
from .specs import floating, like_first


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


CHILD_SEED = Op("split_random_seed", _child, infer=like_first, steered_by=(1,))
DROPOUT: Op = Op(
    "dropout",
    dropout,
    lambda tape, node, grad: (tape(DROPOUT, grad, node.inputs[1], **node.attrs),),
    floating,
    steered_by=(1,),
)
UNIFORM = Op("random_uniform", _uniform, infer=lambda seed, spec, **attrs: floating(spec))
NORMAL = Op("random_normal", _normal, infer=lambda seed, spec, **attrs: floating(spec))
