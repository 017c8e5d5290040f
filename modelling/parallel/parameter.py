"""How a parameter is split. Loading, exporting and initialising all derive from this."""

from dataclasses import dataclass
from typing import Callable, Optional, Sequence, Tuple

import numpy as np
import torch

Shape = Tuple[int, ...]
InitMethod = Callable[[Shape], np.ndarray]


def xavier_normal(shape: Shape) -> np.ndarray:
    return np.random.normal(0, np.sqrt(2 / sum(shape)), shape)


@dataclass(frozen=True)
class Split:
    """An axis of equal `sections`, each of which is dealt out in whole `unit`s, such as heads.

    The last shards are padded with zeros where the units do not divide evenly.
    """

    axis: int
    shards: int
    unit: int = 1
    sections: int = 1

    def width(self, size: int) -> int:
        """A shard's part of one section, for an axis of this size."""
        return -(-size // (self.sections * self.unit * self.shards)) * self.unit


@dataclass(frozen=True)
class Parameter:
    shape: Shape  # whole, and without padding
    split: Optional[Split] = None  # None: every replica holds all of it
    init: InitMethod = np.zeros

    @property
    def shards(self) -> int:
        return self.split.shards if self.split else 1

    @property
    def shard_shape(self) -> Shape:
        shape = list(self.shape)
        if self.split:
            shape[self.split.axis] = self.split.width(shape[self.split.axis]) * self.split.sections
        return tuple(shape)

    def shard(self, whole: torch.Tensor, index: int) -> torch.Tensor:
        """One shard, which is a view of `whole` where it can be."""
        if not self.split or self.shards == 1:
            return whole
        axis, width = self.split.axis, self.split.width(self.shape[self.split.axis])
        sections = whole.movedim(axis, 0).unflatten(0, (self.split.sections, -1))
        part = sections[:, index * width : (index + 1) * width]
        if part.shape[1] < width:
            padding = part.new_zeros((len(part), width - part.shape[1], *part.shape[2:]))
            part = torch.cat([part, padding], 1)
        return part.flatten(0, 1).movedim(0, axis)

    def join(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """The inverse of `shard`."""
        if not self.split or self.shards == 1:
            return shards[0]
        axis, sections = self.split.axis, self.split.sections
        parts = [shard.movedim(axis, 0).unflatten(0, (sections, -1)) for shard in shards]
        padded = torch.cat(parts, 1)
        return padded[:, : self.shape[axis] // sections].flatten(0, 1).movedim(0, axis)
