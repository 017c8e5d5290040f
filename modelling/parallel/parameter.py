"""A parameter's shape and split, from which loading, exporting and initialisation derive."""

from dataclasses import dataclass
from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np
import torch

Shape = Tuple[int, ...]
InitMethod = Callable[[Shape], np.ndarray]

#: The axes of a linear layer's weight, which is (in, out).
ROWS, COLUMNS = 0, 1


def xavier_normal(shape: Shape) -> np.ndarray:
    return np.random.normal(0, np.sqrt(2 / sum(shape)), shape)


class Run(NamedTuple):
    """Consecutive elements of a split axis that a shard holds, and the zeros that follow them."""

    start: int
    size: int
    padding: int

    @classmethod
    def within(cls, start: int, size: int, offset: int, width: int) -> "Run":
        """Take `width` places, from `offset` on, of the `size` elements that begin at `start`."""
        real = min(max(size - offset, 0), width)
        return cls(start + offset if real else 0, real, width - real)


@dataclass(frozen=True)
class Split:
    """How an axis is divided among shards, in whole `unit`s, such as heads.

    The axis may have `sections`, such as query, key and value, which are divided separately: a
    number of equal ones, or their sizes. If the units do not divide, the last shards are padded.
    """

    axis: int
    shards: int
    unit: int = 1
    sections: Union[int, Tuple[int, ...]] = 1

    def sizes(self, size: int) -> List[int]:
        """Return the size of each section, for an axis of this size."""
        if isinstance(self.sections, int):
            return [size // self.sections] * self.sections
        return list(self.sections)

    def widths(self, size: int) -> List[int]:
        """Return the size of each section on one shard, padding included."""
        return [-(-part // (self.unit * self.shards)) * self.unit for part in self.sizes(size)]

    def _runs(self, size: int, index: int) -> Iterator[Run]:
        """Yield what one shard holds, in its own order."""
        start = 0
        for section, width in zip(self.sizes(size), self.widths(size)):
            yield Run.within(start, section, index * width, width)
            start += section


@dataclass(frozen=True)
class Parameter:
    """A weight's unsplit shape, and how it is split across a layer's replicas."""

    shape: Shape  # whole, and without padding
    split: Optional[Split] = None  # None: every replica holds all of it
    init: InitMethod = np.zeros
    #: It is not split, but each replica applies it to other data, so its gradient is all-reduced.
    summed: bool = False
    #: PyTorch stores it transposed, as it does the weight of a linear layer.
    transposed: bool = False

    @property
    def shards(self) -> int:
        return self.split.shards if self.split else 1

    @property
    def shard_shape(self) -> Shape:
        shape = list(self.shape)
        if self.split:
            shape[self.split.axis] = sum(self.split.widths(shape[self.split.axis]))
        return tuple(shape)

    def shard(self, whole: torch.Tensor, index: int) -> torch.Tensor:
        """Return one shard, padded with zeros. It is a view of `whole` where possible."""
        if not self.split or (self.shards == 1 and self.shard_shape == self.shape):
            return whole
        axis = self.split.axis
        rows, parts = whole.movedim(axis, 0), []
        for start, size, padding in self.split._runs(self.shape[axis], index):
            parts.append(rows[start : start + size])
            if padding:
                parts.append(rows.new_zeros((padding, *rows.shape[1:])))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).movedim(0, axis)

    def join(self, shards: Sequence[torch.Tensor]) -> torch.Tensor:
        """Join the shards and drop their padding: the inverse of `shard`."""
        if not self.split or (self.shards == 1 and self.shard_shape == self.shape):
            return shards[0]
        axis, parts = self.split.axis, {}
        for index, shard in enumerate(shards):
            runs = list(self.split._runs(self.shape[axis], index))
            padded = shard.movedim(axis, 0).split([run.size + run.padding for run in runs])
            parts.update({run.start: t[: run.size] for run, t in zip(runs, padded) if run.size})
        return torch.cat([parts[start] for start in sorted(parts)]).movedim(0, axis)

    def describe(self) -> str:
        """Describe the shape and the split for a message, in PyTorch's layout."""
        order = -1 if self.transposed else 1
        shape, shard = self.shape[::order], self.shard_shape[::order]
        if not self.split or (self.shards == 1 and shard == shape):
            return f"{shape}, whole"
        sizes = self.split.sizes(self.shape[self.split.axis])
        sections = f", in sections of {sizes}" if len(sizes) > 1 else ""
        return f"{shape} as {self.shards} of {shard}{sections}"
