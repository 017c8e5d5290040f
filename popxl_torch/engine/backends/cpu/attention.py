"""Attention over packed rows. Tensors are (batch, length, heads, features).

After the query, key and value come the queries' segments, the keys', the window, the scale and, if
there is dropout, its seed. Unless attention is `causal`, a query sees its whole segment.
"""

import struct
from typing import Any, List, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import compiled
from .dropout import Mask, dropout

# As in attention.c.
_BLOCK, _TILE_COLUMNS, _COPIES = 32, 16, 11


def attend(*operands: Tensor, causal: bool, rate: float) -> Tuple[Tensor, Tensor]:
    """The second result serves `attend_backward`."""
    q = operands[0]
    statistics = q.new_zeros((2, len(q), q.shape[2], q.shape[1]), dtype=torch.float32)
    kernel = compiled.kernel("attention", "attend") if q.is_cpu else None
    if kernel is None:
        return _by_pytorch(*operands, causal=causal, rate=rate), statistics
    out = statistics.new_empty(q.shape)
    kernel(*_arguments(*operands, causal=causal, rate=rate), out, statistics)
    return out.to(q.dtype), statistics


def attend_backward(
    grad: Tensor, statistics: Tensor, *operands: Tensor, causal: bool, rate: float
) -> Tuple[Tensor, ...]:
    kernel = compiled.kernel("attention", "attend_backward") if grad.is_cpu else None
    if kernel is None:
        with torch.enable_grad():
            qkv = [t.detach().requires_grad_() for t in operands[:3]]
            again = _by_pytorch(*qkv, *operands[3:], causal=causal, rate=rate)
        return torch.autograd.grad(again, qkv, grad)
    gradients = [statistics.new_empty(t.shape) for t in operands[:3]]
    arguments = _arguments(*operands, causal=causal, rate=rate)
    kernel(*arguments, grad.float().contiguous(), statistics.contiguous(), *gradients)
    return tuple(gradient.to(grad.dtype) for gradient in gradients)


def by_head(t: Tensor) -> Tensor:
    """In float32 on a CPU, like the C kernels: PyTorch would round the softmax's weights."""
    wide = t.float() if t.is_cpu else t
    return (wide if wide.stride(-1) == 1 else wide.contiguous()).transpose(1, 2)


def within(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window)


def _by_pytorch(*operands: Tensor, causal: bool, rate: float) -> Tensor:
    segments, key_segments, window, scale, *seed = operands[3:]
    q, k, v = map(by_head, operands[:3])
    seen = segments[:, None, :, None] == key_segments[:, None, None, :]
    if causal:
        places = torch.arange(segments.shape[1], device=q.device)
        seen &= within(places, places, int(window))
    else:  # Padding may have no key of its own, and seeing nothing gives NaN.
        seen |= ~seen.any(-1, keepdim=True)
    if seed:  # PyTorch's fused attention takes none.
        scores = (q.float() @ k.float().mT * float(scale)).masked_fill(~seen, float("-inf"))
        factors = dropout(torch.ones_like(scores), seed[0], rate)
        out = (scores.softmax(-1) * factors).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=seen, scale=float(scale))
    return out.transpose(1, 2).to(operands[0].dtype)


def _arguments(*operands: Tensor, causal: bool, rate: float) -> List[Any]:
    """Those that both of attention.c's functions start with."""
    segments, key_segments, window, scale, *seed = operands[3:]
    qkv = [_with_even_steps(t.float()) for t in operands[:3]]
    (batch, queries, heads, features), keys = qkv[0].shape, qkv[1].shape[1]
    stride = _rounded_up(max(queries, keys), _BLOCK) + 16
    space = _COPIES * stride * max(_rounded_up(features, _TILE_COLUMNS), _BLOCK)
    reach, steps = max(1, int(window)) if causal else 0, [t.stride(1) for t in qkv]
    mask: Optional[bytes] = Mask.of(seed[0], rate).packed() if seed else None
    return [
        *qkv,
        *(t.int().contiguous() for t in (segments, key_segments)),
        scale.float(),
        mask,
        struct.pack("10q", batch, queries, keys, heads, features, reach, *steps, space),
        qkv[0].new_empty(space * torch.get_num_threads()),
    ]


def _with_even_steps(t: Tensor) -> Tensor:
    """One stride leads from each token to the next, across rows too, and a token is contiguous."""
    by_row, by_token, *within_token = t.stride()
    is_even = by_row == by_token * t.shape[1] and within_token == [t.shape[3], 1]
    return t if is_even else t.new_empty(t.shape).copy_(t)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
