"""Tuning of how the host's memory is allocated."""

import ctypes
import math
import mmap
import platform
from contextlib import suppress
from typing import Tuple

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 << 20
_HUGE_PAGE = 2 << 20


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed activation to the kernel, to fault it in again.

    This holds for the whole process.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def zeros_in_huge_pages(shape: Tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Where Linux grants them, they spare a large tensor most page faults and table walks."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(shape, dtype=dtype)
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(shape)
