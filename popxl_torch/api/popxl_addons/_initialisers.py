"""Data sources for variable factories."""

import math
from typing import Callable, Sequence

import numpy as np
import torch

_DEVIATION = 0.02
_CUT = 2.0  # in standard deviations


def filled(shape: Sequence[int], value: float) -> Callable[[], np.ndarray]:
    """Return an array of one value, with zero strides so that it takes no memory."""
    return lambda: np.broadcast_to(np.float32(value), tuple(shape))


def truncated_normal(shape: Sequence[int]) -> Callable[[], np.ndarray]:
    """Draw small random weights from NumPy's global generator.

    Each is the quantile of one uniform draw, which is how SciPy samples for the SDK.
    """
    reach = math.erf(_CUT / math.sqrt(2))

    def draw() -> np.ndarray:
        levels = torch.from_numpy(np.random.uniform(-reach, reach, tuple(shape)))
        return levels.erfinv_().mul_(math.sqrt(2) * _DEVIATION).float().numpy()

    return draw
