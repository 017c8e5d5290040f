"""Page-locked host memory, from which a GPU copies while it computes."""

import math
import mmap
import warnings
import weakref
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..backends.cuda.trial import KernelWarning
from ..ir.graph import Spec
from .memory import BufferLocation

# PyTorch rounds pinned memory up to a power of two, and never frees it. So it gets only the small.
_LEAST_REGISTERED = 1 << 16  # bytes


@dataclass(frozen=True)
class PinnedLocation(BufferLocation):
    gpu: int = 0

    def empty(self, spec: Spec) -> Tensor:
        dtype = spec.dtype.storage
        size = math.prod(spec.shape) * dtype.itemsize
        if size < _LEAST_REGISTERED:
            return torch.empty(spec.shape, dtype=dtype, pin_memory=True)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        lease = np.frombuffer(pages, np.uint8)
        if self._register(lease.ctypes.data, size):
            weakref.finalize(lease, self._unregister, lease.ctypes.data, pages).atexit = False
        return torch.from_numpy(lease).view(dtype).view(spec.shape)

    def copy(self, value: Tensor, spec: Spec) -> Tensor:
        return self.empty(spec).copy_(value)

    def _register(self, address: int, size: int) -> bool:
        with torch.cuda.device(self.gpu):  # This thread's own may be another.
            if not int(torch.cuda.cudart().cudaHostRegister(address, size, 0)):
                return True
            with suppress(RuntimeError):  # CUDA reports the error again at the next launch.
                torch.ones(1, device="cuda")
        message = "The system would pin no more memory, so offloading is slower, and as correct."
        warnings.warn(message, KernelWarning, stacklevel=1)
        return False

    def _unregister(self, address: int, pages: mmap.mmap) -> None:
        """It takes `pages` so that they stay mapped until it has ended."""
        with torch.cuda.device(self.gpu):
            torch.cuda.synchronize()
            torch.cuda.cudart().cudaHostUnregister(address)
