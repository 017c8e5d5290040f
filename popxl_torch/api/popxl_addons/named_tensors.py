"""Trees of tensors and of their host data."""

from typing import Dict, Mapping, Tuple

import numpy as np
import popxl
from popxl_addons.dot_tree import DotTree


class NamedTensorData(DotTree[np.ndarray]):
    """A tree of host arrays."""


class NamedTensors(DotTree[popxl.Tensor]):
    """A tree of tensors."""

    @property
    def tensors(self) -> Tuple[popxl.Tensor, ...]:
        """The leaves, sorted by each tensor's own name and not by its key."""
        return tuple(sorted(self.values_flat(), key=lambda t: t.name))

    @property
    def named_tensors(self) -> Dict[str, popxl.Tensor]:
        return self.to_dict()

    def remap(self, mapping: Mapping[popxl.Tensor, popxl.Tensor]) -> "NamedTensors":
        """The same structure with every leaf replaced through `mapping`."""
        return self.map(mapping.__getitem__)


def print_named_tensors(named_tensors: NamedTensors) -> None:
    """Print each key with its tensor's name, dtype and shape."""
    for key, t in named_tensors.to_dict().items():
        print(f"{key}: {t!r}")
