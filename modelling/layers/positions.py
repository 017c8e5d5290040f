"""How self-attention tells positions apart: by rotation, or by a bias for each distance."""

import math
from typing import List, Optional, Sequence, Tuple

import numpy as np
import popxl
import torch
from popxl import Tensor, ops
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed

from ..config import ModelConfig


def rotate(
    config: ModelConfig, heads: Sequence[Tensor], positions: Tensor, is_local: Optional[Tensor]
) -> List[Tensor]:
    """Rotate (batch, length, heads, channels) tensors. `is_local` is 1 in a local block, else 0."""
    dtype, divisors = heads[0].dtype, np.array(config.rotary_divisors or 1)
    tables = _sines_and_cosines(positions, _frequencies(config, config.rotary_base) / divisors)
    tables = [ops.cast(table * config.rotary_magnitude, dtype) for table in tables]
    if is_local is not None:
        # Choosing between two results, not two bases, keeps the sines out of the loop over blocks.
        local = _sines_and_cosines(positions, _frequencies(config, config.local_rotary_base))
        share = ops.cast(is_local, dtype)
        tables = [a * (1 - share) + ops.cast(b, dtype) * share for a, b in zip(tables, local)]
    sines, cosines = tables
    return [rotary_pos_embed(t, sines, cosines, config.rotary_dim) for t in heads]


def _frequencies(config: ModelConfig, base: float) -> np.ndarray:
    """In float32, like Transformers': a long text multiplies their rounding by its length."""
    exponents = torch.arange(0, config.rotary_dim, 2, dtype=torch.float32) / config.rotary_dim
    return (1 / float(base) ** exponents).numpy()


def _sines_and_cosines(positions: Tensor, frequencies: np.ndarray) -> List[Tensor]:
    """Compute them for these positions alone: a table for 131,072 would not fit on an IPU."""
    places = ops.cast(positions, popxl.float32).reshape((*positions.shape, 1))
    angles = places * popxl.constant(frequencies, popxl.float32)
    return [ops.sin(angles), ops.cos(angles)]


def distance_buckets(config: ModelConfig) -> Tuple[int, ...]:
    """Return T5's bucket for each distance from a query to a key, as `DistanceBias` takes them.

    An encoder gives each direction half of the buckets. Half of those hold one distance each, and
    the others grow geometrically.
    """
    count = config.distance_buckets if config.causal else config.distance_buckets // 2
    exact, distances = count // 2, torch.arange(config.max_distance + 1)
    # In float32, since the rounding decides on which side of a border a distance falls.
    growth = (distances[exact:].float() / exact).log() / math.log(config.max_distance / exact)
    far = (exact + (growth * (count - exact)).long()).clamp(max=count - 1)
    behind = [*range(exact), *far.tolist()]
    return (*behind[::-1], *(0 if config.causal else count + bucket for bucket in behind[1:]))
