"""Declare and fetch the tensors of a quantised weight, for the linears and for the head."""

import math
from dataclasses import dataclass
from typing import Sequence, Union

import popxl
import torch
from popxl import Tensor

from ..config import ModelConfig
from ..parallel.group import pad_or_trim
from ..parallel.module import TPModule
from ..parallel.parameter import Parameter, Split
from ..quantization import CODES, GROUP, OFFSETS, SCALES, HeadScheme, LinearScheme

Scheme = Union[LinearScheme, HeadScheme]


@dataclass(frozen=True)
class QuantizedPart(Parameter):
    """One of the tensors that replace a module's `weight` when it is quantised."""

    #: Computes all of those tensors, by name, from the whole weight.
    scheme: Scheme = HeadScheme(0)  # noqa: RUF009 (it is frozen, and always given)
    dtype: torch.dtype = torch.float32  # in which it does


def split_unit(config: ModelConfig, features: int) -> int:
    """Return how many of these features stay on one shard together: a group, if quantised."""
    return math.gcd(features, GROUP) if config.weight_bits else 1


def declare_quantized(
    module: TPModule,
    shape: Sequence[int],
    split: Split,
    bits: int,
    scheme: Scheme,
    prefix: str = "",
) -> None:
    """Declare a weight's codes, scales and offsets. `shape` and `split` are (outputs, groups)."""
    codes = (GROUP, torch.uint8) if bits == 8 else (GROUP // 4, torch.int16)
    factors = 1, torch.float16
    for name, (size, dtype) in {CODES: codes, SCALES: factors, OFFSETS: factors}.items():
        part = QuantizedPart((*shape, size), split, scheme=scheme, dtype=dtype)
        module.declare(prefix + name, part)


def quantized_weight(module: TPModule, bits: int, prefix: str = "") -> Sequence[Tensor]:
    """Return this shard's codes, scales and offsets."""
    # LinearGQ's words are unsigned, but PyTorch computes only with signed ones.
    codes = module.parameter(prefix + CODES, popxl.uint8 if bits == 8 else popxl.int16)
    return [codes, *(module.parameter(prefix + name, popxl.float16) for name in (SCALES, OFFSETS))]


def pad_to_groups(x: Tensor, unit: int) -> Tensor:
    """Pad each run of `unit` features with zeros to whole groups, to match a quantised weight."""
    for size in (unit, GROUP):
        x = pad_or_trim(x, x.shape[-1] + -x.shape[-1] % size, axis=x.rank - 1)
        x = x.reshape((*x.shape[:-1], -1, size))
    return x.reshape((x.shape[0], -1))
