"""Data sources for variable factories."""

from typing import Callable, Sequence

import numpy as np

_DEVIATION = 0.02
_CUT = 2.0  # in standard deviations


def filled(shape: Sequence[int], value: float) -> Callable[[], np.ndarray]:
    """One value everywhere, with zero strides so that it takes no memory."""
    return lambda: np.broadcast_to(np.float32(value), tuple(shape))


def truncated_normal(shape: Sequence[int]) -> Callable[[], np.ndarray]:
    """Small random weights from NumPy's global generator."""

    def draw() -> np.ndarray:
        values = np.random.standard_normal(int(np.prod(shape))).astype(np.float32)
        outliers = np.flatnonzero(np.abs(values) > _CUT)
        while outliers.size:
            values[outliers] = np.random.standard_normal(outliers.size)
            outliers = outliers[np.abs(values[outliers]) > _CUT]
        values *= _DEVIATION
        return values.reshape(shape)

    return draw
