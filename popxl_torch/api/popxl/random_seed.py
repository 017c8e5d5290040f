"""Seeds, made on the host."""

from typing import Any, Tuple

import numpy as np


def uint64_to_two_uint32(num: Any) -> Tuple[Any, Any]:
    """The high and the low word."""
    high, low = np.divmod(np.asarray(num, np.uint64), np.uint64(2**32))
    return high.astype(np.uint32), low.astype(np.uint32)


def two_uint32_to_uint64(a: Any, b: Any) -> Any:
    return np.asarray(a, np.uint64) * np.uint64(2**32) + np.asarray(b, np.uint64)


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> np.ndarray:
    """One pair of words for each batch, micro-batch and replica. Axes of size 1 are dropped."""
    shape = (batches_per_step, gradient_accumulation_factor, replicas)
    draws = np.random.default_rng(seed + offset).integers(2**64, size=shape, dtype=np.uint64)
    return np.stack(uint64_to_two_uint32(draws), axis=-1).squeeze()
