"""One replica's entries of a buffer, and its queue of a stream."""

from typing import Any, Dict, Optional

import numpy as np
import torch
from torch import Tensor

from ..compiler.layouts import Packing
from ..ir import dtypes
from ..ir.state import Buffer, Stream
from .conveyor import Conveyor
from .memory import BufferLocation


class BufferStorage:
    """A buffer's entries. Loads and stores move references, and memory is taken on first use."""

    def __init__(
        self,
        buffer: Buffer,
        device: torch.device,
        location: BufferLocation,
        poisoned: bool,
        packing: Optional[Packing],
        conveyor: Optional[Conveyor] = None,
    ) -> None:
        """Entries are used on `device`, and wait in `location`. A `conveyor` carries them."""
        #: How often an entry has changed its address, which a captured loop has recorded.
        self.moves = 0
        self._spec, self._entries = buffer.spec, buffer.entries
        self._device, self._location = device, location
        self._poisoned, self._packing, self._conveyor = poisoned, packing, conveyor
        self._is_offloaded = location != BufferLocation(device)
        self._is_away = location.device != device
        self._held: Dict[int, Any] = {}
        self._uniform: Dict[int, Tensor] = {}

    def load(self, offset: Tensor) -> Any:
        entry = int(offset.item())
        if entry not in self._held:
            self.moves += 1  # A Ctrl-C in `store` may have lost the tensor that was recorded.
            initial = self._initial(entry)
            self._held[entry] = self._packing.pack(initial) if self._packing else initial
        if self._conveyor:
            return self._conveyor.load(self._held[entry])
        return self._held[entry].to(self._device) if self._is_away else self._held[entry]

    def store(self, offset: Tensor, value: Tensor) -> None:
        entry = self._checked(int(offset.item()))
        if self._conveyor:
            if entry not in self._held:
                self._held[entry] = self._location.empty(self._spec)
            self._conveyor.store(self._held[entry], value)
            return
        before = self._held.pop(entry, None)
        self.moves += before is not value and _address(before) != _address(value)
        del before
        self._held[entry] = self._location.keep(value, self._spec) if self._is_offloaded else value

    def write(self, entry: int, data: Tensor) -> None:
        """Fill an entry from the host, with a copy of `data`."""
        if self._conveyor:
            self._conveyor.forget()
        self._held.pop(entry, None)
        self.moves += 1
        if data.numel() > 1 and not any(data.stride()):
            self._uniform[entry] = data
        elif self._packing:  # which copies
            self._held[entry] = self._packing.pack(data)
        else:
            self._held[entry] = self._location.copy(data, self._spec)

    def read(self, entry: int) -> Tensor:
        """Return an entry's content, which a later run may change."""
        if entry not in self._held:
            return self._initial(entry)
        if self._conveyor:
            self._conveyor.settle()
        return self._packing.unpack(self._held[entry]) if self._packing else self._held[entry]

    def _checked(self, entry: int) -> int:
        if not 0 <= entry < self._entries:
            raise IndexError(
                f"Offset {entry} is outside a remote buffer of {self._entries} entries. "
                "Give the buffer more entries, or wrap the offset."
            )
        return entry

    def _initial(self, entry: int) -> Tensor:
        if self._checked(entry) in self._uniform:
            return self._location.copy(self._uniform[entry], self._spec)
        empty = self._location.empty(self._spec)
        return empty.copy_(dtypes.poison(self._spec.dtype)) if self._poisoned else empty


def _address(held: Any) -> Any:
    return (held.data_ptr(), held.stride()) if isinstance(held, Tensor) else None


class StreamQueue:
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
