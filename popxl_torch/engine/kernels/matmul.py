"""Matrix products, by the fastest route that this processor has."""

import functools
from typing import Optional

import torch
from torch import Tensor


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
    b, bias = b.to(a.dtype), bias if bias is None else bias.to(a.dtype)
    if _suits_onednn(a, b):
        return onednn_linear(a, b.T, bias).to(dtype)
    return (torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)).to(dtype)


def add_product(total: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`total += a @ b`, for matrices."""
    a, b = computable(a), computable(b)
    if a.dtype == total.dtype and not _suits_onednn(a, b):
        return total.addmm_(a, b)
    return total.add_(matmul(a, b, None, a.dtype))


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    matrices = a.dim() == b.dim() == 2 and a.numel() > 0 and b.numel() > 0
    return matrices and a.is_cpu and a.dtype == torch.float32 and prefers_onednn()
