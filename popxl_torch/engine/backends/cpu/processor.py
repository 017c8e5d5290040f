"""What this processor, and this build of PyTorch, can do."""

import functools
from pathlib import Path
from typing import FrozenSet, NamedTuple, Optional

import torch
from torch import Tensor


class Processor(NamedTuple):
    """The traits that decide which kernel is fastest."""

    avx512: bool = False
    bfloat16: bool = False
    amd: bool = False
    amx: bool = False


def this_processor() -> Processor:
    avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    words = cpuinfo_words()
    return Processor(avx512, has_native_bfloat16(), "AuthenticAMD" in words, "amx_bf16" in words)


@functools.lru_cache(maxsize=None)
def cpuinfo_words() -> FrozenSet[str]:
    """Return the vendor's name and the feature flags among other words, on Linux."""
    description = Path("/proc/cpuinfo")
    return frozenset(description.read_text().split() if description.exists() else ())


@functools.lru_cache(maxsize=None)
def has_native_bfloat16() -> bool:
    """Whether the processor has bfloat16 instructions. Emulating them is slower than float32."""
    probes = ("_is_avx512_bf16_supported", "_is_amx_tile_supported")
    return any(getattr(torch.cpu, p, bool)() for p in probes) and has_onednn(torch.bfloat16)


@functools.lru_cache(maxsize=None)
def has_onednn(dtype: torch.dtype) -> bool:
    """Whether PyTorch's private oneDNN ops exist here, and take this type."""
    try:
        ones = torch.ones(2, 2, dtype=dtype, device="cpu")
        onednn_linear(ones, torch.ops.mkldnn._reorder_linear_weight(ones, 1), None)
    except (AttributeError, RuntimeError):
        return False
    return True


def onednn_linear(x: Tensor, weight: Tensor, bias: Optional[Tensor]) -> Tensor:
    bias = bias if bias is None else bias.contiguous()  # with packed weights, strides are ignored
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
