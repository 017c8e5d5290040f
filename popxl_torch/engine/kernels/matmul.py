"""Matrix products, by the fastest route that this processor has."""

import functools
from pathlib import Path
from typing import Optional

import torch
from torch import Tensor

from . import compiled

#: A product with a size no larger than this takes as long as its operands take to read.
THIN = 64
# As in product.c.
_WORKSPACE, _BLOCK_COLUMNS = 1026 * 768, 64
_WORTH_COMPILING = 1 << 24  # multiplications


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
    """On AMD processors with only AVX2, ours is about a tenth faster than either library's."""
    description = Path("/proc/cpuinfo")
    is_amd = description.exists() and "AuthenticAMD" in description.read_text()
    return is_amd and not prefers_onednn() and compiled.kernel("product") is not None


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
    if _suits_own(a, b):
        out = a.new_empty((len(a), b.shape[1]))
        start = out if bias is None else out.copy_(bias)
        return own_product(start, a, b, adds=bias is not None).to(dtype)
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
        return total.add_((computable(b).T @ a.T).T)  # This way round, `a` is read in order.
    if total.is_contiguous() and _suits_own(a, b):
        return own_product(total, a, b, adds=True)
    return total.addmm_(a, computable(b))


def own_product(out: Tensor, a: Tensor, b: Tensor, adds: bool) -> Tensor:
    kernel = compiled.kernel("product")
    assert kernel and out.shape == (len(a), b.shape[1]) and a.shape[1] == len(b) > 0
    assert out.dtype == a.dtype == torch.float32  # `b` is widened as it is read.
    sizes = (*a.shape, b.shape[1], *a.stride(), *b.stride())
    kernel(a, b, out, a.new_empty(_WORKSPACE), *sizes, compiled.TYPES[b.dtype], adds)
    return out


def _are_float32_matrices(a: Tensor, b: Tensor) -> bool:
    matrices = a.dim() == b.dim() == 2 and a.numel() > 0 and b.numel() > 0
    return matrices and a.is_cpu and a.dtype == torch.float32


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    return _are_float32_matrices(a, b) and prefers_onednn()


def _suits_own(a: Tensor, b: Tensor) -> bool:
    return (
        _are_float32_matrices(a, b)
        and a.numel() * b.shape[1] >= _WORTH_COMPILING
        and b.shape[1] >= _BLOCK_COLUMNS * torch.get_num_threads()  # work for every thread
        and prefers_own_product()
    )
