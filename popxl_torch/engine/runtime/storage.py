"""One replica's slots of a buffer, and its queue of a stream."""

from typing import Any, Dict, Optional

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu import packing
from ..ir import dtypes
from ..ir.state import Buffer, Stream
from .memory import BufferLocation


class Moves:
    """Counts how often any slot of a program has come to lie at another address."""

    count = 0


class BufferStorage:
    """Loads and stores move references. A slot takes memory only when it is first used."""

    def __init__(
        self,
        buffer: Buffer,
        device: torch.device,
        home: BufferLocation,
        poisoned: bool,
        transposed: Optional[bool],
        moves: Moves,
    ) -> None:
        """Values are used on `device`. `transposed` is None unless they are packed weights."""
        self._spec, self._entries = buffer.spec, buffer.entries
        self._device, self._home, self._moves = device, home, moves
        self._poisoned, self._transposed = poisoned, transposed
        self._is_offloaded, self._is_away = home != BufferLocation(device), home.device != device
        self._held: Dict[int, Any] = {}
        self._uniform: Dict[int, Tensor] = {}

    def load(self, offset: Tensor) -> Any:
        entry = int(offset.item())
        if entry not in self._held:
            self._held[entry] = self._laid_out(self._initial(entry))
        return self._held[entry].to(self._device) if self._is_away else self._held[entry]

    def store(self, offset: Tensor, value: Tensor) -> None:
        entry = self._checked(int(offset.item()))
        before = self._held.pop(entry, None)
        self._moves.count += before is not value and _place(before) != _place(value)
        del before
        self._held[entry] = self._home.keep(value, self._spec) if self._is_offloaded else value

    def write(self, entry: int, data: Tensor) -> None:
        """Fill a slot from the host, with a copy of `data`."""
        self._held.pop(entry, None)
        self._moves.count += 1
        if data.numel() > 1 and not any(data.stride()):
            self._uniform[entry] = data
        elif self._transposed is None:
            self._held[entry] = self._home.copy(data, self._spec)
        else:  # packing copies
            self._held[entry] = self._laid_out(data.to(self._spec.dtype.storage))

    def read(self, entry: int) -> Tensor:
        """A slot's content, which a later run may change."""
        held = self._held[entry] if entry in self._held else self._initial(entry)
        if isinstance(held, Tensor):
            return held
        return held.unpack().T if self._transposed else held.unpack()

    def _checked(self, entry: int) -> int:
        if not 0 <= entry < self._entries:
            raise IndexError(
                f"Offset {entry} is outside a remote buffer of {self._entries} entries. "
                "Give the buffer more entries, or wrap the offset."
            )
        return entry

    def _initial(self, entry: int) -> Tensor:
        if self._checked(entry) in self._uniform:
            return self._home.copy(self._uniform[entry], self._spec)
        empty = self._home.empty(self._spec)
        return empty.copy_(dtypes.poison(self._spec.dtype)) if self._poisoned else empty

    def _laid_out(self, data: Tensor) -> Any:
        if self._transposed is None:
            return data
        return packing.pack(data.T if self._transposed else data)


def _place(held: Any) -> Any:
    return (held.data_ptr(), held.stride()) if isinstance(held, Tensor) else None


class Queue:
    """Steps through the rows of a host array, starting again at the end."""

    def __init__(self, stream: Stream) -> None:
        self._dtype = stream.spec.dtype
        self.start(np.empty(0))

    def start(self, rows: np.ndarray) -> None:
        self._rows, self._count = rows, 0

    def load(self) -> Tensor:
        return dtypes.from_host(self._next(), self._dtype).contiguous()

    def store(self, value: Tensor) -> None:
        self._next()[...] = dtypes.to_host(value, self._dtype)

    def _next(self) -> np.ndarray:
        self._count += 1
        return self._rows[(self._count - 1) % len(self._rows), ...]
