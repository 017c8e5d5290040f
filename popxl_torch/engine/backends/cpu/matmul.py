"""Matrix products, by the fastest route that this processor has."""

import functools
import math
from pathlib import Path
from typing import Callable, Optional, Tuple

import torch
from torch import Tensor

from . import allocator, compiled

#: A product with a size no larger than this takes as long as its operands take to read.
THIN = 64
# As in product.c.
_TILE_ROWS, _TILE_COLUMNS, _DEPTH, _BLOCK_COLUMNS = 6, 16, 768, 64
_MOST_ROWS = 1026  # of a thread's copy of `a`, which then takes 3 MiB
_WORTH_COMPILING = 1 << 24  # multiplications
# Up to this size, thin.c beats the blocked products, given a matrix of so many elements.
_VERY_THIN, _WORTH_STREAMING = 32, 1 << 17


@functools.lru_cache(maxsize=None)
def has_onednn(dtype: torch.dtype) -> bool:
    """Whether PyTorch's private oneDNN ops exist here, and take this type."""
    try:
        ones = torch.ones(2, 2, dtype=dtype)
        onednn_linear(ones, torch.ops.mkldnn._reorder_linear_weight(ones, 1), None)
    except (AttributeError, RuntimeError):
        return False
    return True


@functools.lru_cache(maxsize=None)
def has_native_bfloat16() -> bool:
    """Whether the processor has bfloat16 instructions. Emulating them is slower than float32."""
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, p, bool)() for p in probes) and has_onednn(torch.bfloat16)


@functools.lru_cache(maxsize=None)
def prefers_onednn() -> bool:
    """PyTorch's default BLAS leaves AVX-512 unused on AMD processors; oneDNN does not."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and has_onednn(torch.float32)


@functools.lru_cache(maxsize=None)
def prefers_own_product() -> bool:
    """On AMD processors with only AVX2, ours are faster than either library's."""
    description = Path("/proc/cpuinfo")
    is_amd = description.exists() and "AuthenticAMD" in description.read_text()
    return is_amd and not prefers_onednn() and all(map(compiled.kernel, ("product", "thin")))


def onednn_linear(x: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
    bias = bias if bias is None else bias.contiguous()  # with packed weights, strides are ignored
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def computable(t: Tensor) -> Tensor:
    """`t`, widened to float32 if its own type would multiply slowly on its device."""
    slow = t.dtype == torch.float16 or (t.dtype == torch.bfloat16 and not has_native_bfloat16())
    return t.float() if slow and t.is_cpu else t


def matmul(a: Tensor, b: Tensor, bias: Optional[Tensor], dtype: torch.dtype) -> Tensor:
    """`a @ b + bias`, as `dtype`."""
    a = a.float() if dtype == torch.float32 else computable(a)
    own = _own_route(a, b)
    if own:
        out = allocator.activation((len(a), b.shape[1]))
        return own(out, a, b, bias if bias is None else bias.float().contiguous()).to(dtype)
    b, bias = b.to(a.dtype), bias if bias is None else bias.to(a.dtype)
    if _suits_onednn(a, b):
        return onednn_linear(a, b.T, bias).to(dtype)
    return (torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)).to(dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, for matrices."""
    a = computable(a)
    if a.dtype != total.dtype or _suits_onednn(a, b):
        return total.add_(matmul(a, b, None, a.dtype))
    if a.is_cpu and a.stride(0) == 1 and b.shape[1] <= THIN < len(a):
        return total.add_(matmul(b.T, a.T, None, a.dtype).T)  # This way, `a` is read in order.
    own = total.is_contiguous() and _own_route(a, b)
    return own(total, a, b, total) if own else total.addmm_(a, computable(b))


def blocked_product(out: Tensor, a: Tensor, b: Tensor, start: Optional[Tensor]) -> Tensor:
    """`out = start + a @ b`, where `start` is None, a row, or `out` itself."""
    kernel = compiled.kernel("product")
    assert kernel and out.shape == (len(a), b.shape[1]) and a.shape[1] == len(b) > 0
    assert out.dtype == a.dtype == torch.float32  # `b` is widened as it is read.
    assert start is None or start is out or start.shape == out.shape[1:]
    threads = torch.get_num_threads()
    height, width = _rectangle(len(a), b.shape[1], threads)
    sizes = (*a.shape, b.shape[1], height, width, *a.stride(), *b.stride())
    workspace = allocator.activation((threads, height, _DEPTH))
    kernel(a, b, start, out, workspace, *sizes, compiled.TYPES[b.dtype])
    return out


@functools.lru_cache(maxsize=1024)
def _rectangle(rows: int, columns: int, threads: int) -> Tuple[int, int]:
    """The size that gives each thread equally many, and the least of the operands to copy."""
    divisors = (count for count in range(threads, 0, -1) if threads % count == 0)
    bands = min(divisors, key=lambda count: rows / count + columns / (threads // count))
    each = math.ceil(rows / bands / _MOST_ROWS)
    return (
        math.ceil(rows / (bands * each) / _TILE_ROWS) * _TILE_ROWS,
        math.ceil(columns / (threads // bands) / _TILE_COLUMNS) * _TILE_COLUMNS,
    )


def thin_product(out: Tensor, a: Tensor, b: Tensor, start: Optional[Tensor]) -> Tensor:
    """The same, for a multiple of 8 columns."""
    kernel = compiled.kernel("thin")
    assert kernel and out.shape == (len(a), b.shape[1]) and a.shape[1] == len(b) > 0
    assert out.dtype == a.dtype == torch.float32 and b.shape[1] % 8 == 0
    b = b.float().contiguous()
    if start is not None:
        out.copy_(start)
    kernel(a, b, out, *a.shape, b.shape[1], *a.stride(), start is not None)
    return out


def _are_float32_matrices(a: Tensor, b: Tensor) -> bool:
    matrices = a.dim() == b.dim() == 2 and a.numel() > 0 and b.numel() > 0
    return matrices and a.is_cpu and a.dtype == torch.float32


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return _are_float32_matrices(a, b) and prefers_onednn()


def _own_route(a: Tensor, b: Tensor) -> Optional[Callable[..., Tensor]]:
    if not _are_float32_matrices(a, b):
        return None
    (m, k), n = a.shape, b.shape[1]
    least = min(m, k, n)
    is_thin = least <= _VERY_THIN and m * k * n >= least * _WORTH_STREAMING and n % 8 == 0
    large = b if m < n else a
    reads_in_order = least == k or (large.is_contiguous() and large.dtype == torch.float32)
    if is_thin and reads_in_order and prefers_own_product():
        return thin_product
    if m * k * n >= _WORTH_COMPILING and n >= _BLOCK_COLUMNS and prefers_own_product():
        return blocked_product
    return None
