"""One replica's slots of a buffer, and its queue of a stream."""

from typing import Any, Dict, Optional

import numpy as np
import torch
from torch import Tensor

from . import dtypes
from .kernels import packing
from .state import Buffer, Stream


class Slots:
    """Loads and stores move references. A slot takes memory only when it is first used."""

    def __init__(
        self, buffer: Buffer, device: torch.device, poisoned: bool, transposed: Optional[bool]
    ) -> None:
        """`transposed` is None unless the slots hold packed weights."""
        self._spec, self._entries = buffer.spec, buffer.entries
        self._device, self._poisoned, self._transposed = device, poisoned, transposed
        self._held: Dict[int, Any] = {}
        self._uniform: Dict[int, Tensor] = {}

    def load(self, offset: Tensor) -> Any:
        entry = int(offset.item())
        if entry not in self._held:
            self._held[entry] = self._laid_out(self._initial(entry))
        return self._held[entry]

    def store(self, offset: Tensor, value: Tensor) -> None:
        self._held[self._checked(int(offset.item()))] = value

    def write(self, entry: int, data: Tensor) -> None:
        """Fill a slot from the host, with a copy of `data`."""
        self._held.pop(entry, None)
        if data.numel() > 1 and not any(data.stride()):
            self._uniform[entry] = data
        else:
            self._held[entry] = self._laid_out(self._empty().copy_(data))

    def read(self, entry: int) -> Tensor:
        """A slot's content, which a later run may change."""
        held = self._held[entry] if entry in self._held else self._initial(entry)
        if isinstance(held, Tensor):
            return held
        return held.unpack().T if self._transposed else held.unpack()

    def _checked(self, entry: int) -> int:
        if not 0 <= entry < self._entries:
            raise IndexError(f"Offset {entry} is outside a buffer of {self._entries} entries.")
        return entry

    def _empty(self) -> Tensor:
        return torch.empty(self._spec.shape, dtype=self._spec.dtype.storage, device=self._device)

    def _initial(self, entry: int) -> Tensor:
        if self._checked(entry) in self._uniform:
            return self._empty().copy_(self._uniform[entry])
        empty = self._empty()
        return empty.copy_(dtypes.poison(self._spec.dtype)) if self._poisoned else empty

    def _laid_out(self, data: Tensor) -> Any:
        if self._transposed is None:
            return data
        return packing.pack(data.T if self._transposed else data)


class Queue:
    """Steps through the rows of a host array, starting again at the end."""

    def __init__(self, stream: Stream, device: torch.device) -> None:
        self._dtype, self._device = stream.spec.dtype, device
        self.start(np.empty(0))

    def start(self, rows: np.ndarray) -> None:
        self._rows, self._count = rows, 0

    def load(self) -> Tensor:
        return dtypes.from_host(self._next(), self._dtype).to(self._device).contiguous()

    def store(self, value: Tensor) -> None:
        self._next()[...] = dtypes.to_host(value, self._dtype)

    def _next(self) -> np.ndarray:
        self._count += 1
        return self._rows[(self._count - 1) % len(self._rows), ...]
