"""Passes over activations that rows.c makes at once, and PyTorch in several or slowly."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import allocator, compiled


def _kernel(name: str, t: Tensor) -> Any:
    suits = t.dtype is torch.float32 and t.is_cpu and t.is_contiguous() and t.numel()
    return compiled.kernel("rows", name) if suits else None


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    kernel = approximate == "tanh" and _kernel("gelu", x)
    if not kernel:
        return F.gelu(x, approximate=approximate)
    out = allocator.activation(x.shape)
    kernel(x, out, x.numel())
    return out


def gelu_gradient(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    kernel = approximate == "tanh" and _kernel("gelu_gradient", x)
    if not kernel:
        return torch.ops.aten.gelu_backward.default(grad, x, approximate=approximate)
    out = allocator.activation(x.shape)
    kernel(grad.contiguous(), x, out, x.numel())
    return out


def log_totals(x: Tensor) -> Tensor:
    """Each row's log-sum-exp, for a float32 matrix."""
    kernel = _kernel("log_totals", x)
    if not kernel:
        return x.logsumexp(1)
    out = x.new_empty((2, len(x)))
    kernel(x, out, *x.shape)
    return out[0] + out[1].log()


def scaled_exponentials(x: Tensor, shifts: Tensor, factors: Tensor) -> Tensor:
    """`factors * exp(x - shifts)` in float32, with a factor and a shift for each row."""
    kernel = _kernel("scaled_exponentials", x)
    if not kernel:
        return (x - shifts[:, None]).exp_().mul_(factors[:, None])
    out = torch.empty_like(x)
    kernel(x, shifts.contiguous(), factors.contiguous(), out, *x.shape)
    return out
