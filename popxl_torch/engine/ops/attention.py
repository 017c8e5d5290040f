"""Fused attention over packed rows. Tensors are (batch, length, heads, features).

After the query, key and value come the queries' segments, the keys', the window, the scale and, if
there is dropout, its seed. Unless attention is `causal`, a query sees its whole segment.
"""

from typing import Any, List, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Op, ProgramError, Spec
from .random import dropout


def heads_first(t: Tensor) -> Tensor:
    """Swap length and heads. On a CPU, also widen: PyTorch would round the softmax's weights."""
    wide = t.float() if t.is_cpu else t
    return (wide if wide.stride(-1) == 1 else wide.contiguous()).transpose(1, 2)


def window_mask(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window)


def _attend(*operands: Tensor, causal: bool, rate: float) -> Tensor:
    segments, key_segments, window, scale, *seed = operands[3:]
    q, k, v = map(heads_first, operands[:3])
    seen = segments[:, None, :, None] == key_segments[:, None, None, :]
    if causal:
        places = torch.arange(segments.shape[1], device=q.device)
        seen &= window_mask(places, places, int(window))
    else:  # Padding may have no key of its own, and seeing nothing gives NaN.
        seen |= ~seen.any(-1, keepdim=True)
    if seed:  # PyTorch's fused attention takes none.
        scores = (q.float() @ k.float().mT * float(scale)).masked_fill(~seen, float("-inf"))
        factors = dropout(torch.ones_like(scores), seed[0], rate)
        out = (scores.softmax(-1) * factors).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=seen, scale=float(scale))
    return out.transpose(1, 2).to(operands[0].dtype)


def blank_statistics(q: Tensor) -> Tensor:
    return q.new_zeros((2, len(q), q.shape[2], q.shape[1]), dtype=torch.float32)


def _gradients(
    grad: Tensor, statistics: Tensor, *operands: Tensor, **attrs: Any
) -> Tuple[Tensor, ...]:
    with torch.enable_grad():
        qkv = [t.detach().requires_grad_() for t in operands[:3]]
        again = _attend(*qkv, *operands[3:], **attrs)
    return torch.autograd.grad(again, qkv, grad)


def _specs(q: Spec, k: Spec, v: Spec, *others: Spec, **attrs: Any) -> List[Spec]:
    batch, length, heads, features = q.shape
    shapes = (k.shape, *(segments.shape for segments in others[:2]))
    expected = ((batch, k.shape[1], heads, features), (batch, length), k.shape[:2])
    if k != v or shapes != expected or (attrs["causal"] and k != q):
        raise ProgramError(f"{q}, {k}, {v} and segments of {shapes[1:]} do not fit together.")
    return [q, Spec((2, batch, heads, length), dtypes.float32)]


ATTENTION_GRADIENTS = Op(
    "attention_gradients",
    _gradients,
    Flow.REFUSED,
    lambda grad, statistics, *operands, **attrs: operands[:3],
    host_operands=(7, 8, 9),
    fast_only=True,
)
#: In the second result a kernel may leave its softmax's statistics, for its own backward kernel.
ATTENTION = Op(
    "attention",
    lambda q, *others, **attrs: (_attend(q, *others, **attrs), blank_statistics(q)),
    lambda tape, node, grad, _: tape(
        ATTENTION_GRADIENTS, grad, node.outputs[1], *node.inputs, **node.attrs
    ),
    _specs,
    host_operands=(5, 6, 7),
    fast_only=True,
)
