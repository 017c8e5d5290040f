"""Allocate the host's memory so as to avoid page faults."""

import ctypes
import functools
import math
import mmap
import platform
import weakref
from contextlib import suppress
from typing import Any, List, Tuple

import numpy as np
import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 << 20
_HUGE_PAGE = 2 << 20
_spare: List[memoryview] = []


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed activation to the kernel, to fault it in again.

    This holds for the whole process.
    """
    if _glibc():
        _glibc().mallopt(_M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
        _glibc().mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def release_freed_memory() -> None:
    """Give the system back the holes in glibc's heap, which loading leaves between weights."""
    _spare.clear()
    if _glibc():
        _glibc().malloc_trim(0)


@functools.lru_cache(maxsize=None)
def _glibc() -> Any:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def empty_in_huge_pages(shape: Tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Allocate in huge pages where Linux grants them, which saves page faults and TLB misses."""
    size = math.prod(shape) * dtype.itemsize
    if size >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # PyTorch then reports the lack of memory, as for any tensor.
            return torch.frombuffer(_huge_pages(size), dtype=dtype).view(shape)
    return torch.empty(shape, dtype=dtype, device="cpu")


def activation(shape: Tuple[int, ...]) -> torch.Tensor:
    """Allocate a float32 tensor, in huge pages if glibc would map it afresh each time."""
    if 4 * math.prod(shape) >= _LARGEST_MMAP_THRESHOLD:
        return empty_in_huge_pages(shape, torch.float32)
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def recycled(count: int, dtype: torch.dtype) -> torch.Tensor:
    """Allocate a vector. If it is too large for glibc to keep, reuse the last one freed."""
    size = count * dtype.itemsize
    if size < _LARGEST_MMAP_THRESHOLD or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.empty(count, dtype=dtype, device="cpu")
    if _spare and len(_spare[-1]) != size:
        _spare.clear()
    memory = _spare.pop() if _spare else _huge_pages(size)
    lease = np.frombuffer(memory, np.uint8)
    weakref.finalize(lease, _spare.append, memory)
    return torch.from_numpy(lease).view(dtype)


def _huge_pages(size: int) -> memoryview:
    """Start at a huge page's boundary, or a tensor of a few MiB would get mostly small pages."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with suppress(OSError):
        memory.madvise(mmap.MADV_NOHUGEPAGE)  # A huge page at either end would be partly wasted.
        memory.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memoryview(memory)[start : start + size]
