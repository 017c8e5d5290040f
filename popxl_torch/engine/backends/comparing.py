"""What the backends' trials share, as they compare kernels with their plain forms."""

from typing import Any, List, Sequence

import torch
from torch import Tensor

from .protocol import Operand


class Sample:
    """Draws a trial's operands on the host, and leaves PyTorch's own generator alone."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(dtype)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator, dtype=torch.int32)

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator, dtype=torch.int32)

    def like(self, operand: Operand, rows: int = 3) -> Tensor:
        """Return a random tensor with the operand's last axis, and few rows on each other."""
        leading = [min(size, rows) for size in operand.shape[:-1]]
        return self.normal(operand.dtype, *leading, *operand.shape[-1:])


def listed(results: Any) -> List[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def compare(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    if [(t.shape, t.dtype) for t in found] != [(t.shape, t.dtype) for t in expected]:
        raise ValueError("its results have other shapes or types than the plain form's")
    for own, plain in zip(found, expected):
        if not plain.numel():
            continue
        error, size = (float(t.abs().max()) for t in (own.double() - plain, plain))
        if not error <= tolerance * size * plain.is_floating_point():  # also if it is NaN
            raise ValueError(f"it is {error:.2g} from the plain form, in values up to {size:.2g}")
