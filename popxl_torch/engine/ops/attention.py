"""Fused attention over packed rows. Tensors are (batch, length, heads, features).

After the query, key and value come the queries' segments, the keys', the window, the scale, the
seed of any dropout, and perhaps a bias. Unless attention is `causal`, a query sees its whole
segment. Consecutive query heads may share a key head.

A bias is two operands: a (buckets, heads) table, and the bucket of each distance from a query to a
key, from -reach to reach. Keys that are further away count as at the reach.
"""

from typing import Any, List, Optional, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, ProgramError, Spec, Value
from .random import dropout

_BIAS = 8  # its place among the operands


def heads_first(t: Tensor) -> Tensor:
    """Swap length and heads. On a CPU, also widen: PyTorch would round the softmax's weights."""
    wide = t.float() if t.is_cpu else t
    return (wide if wide.stride(-1) == 1 else wide.contiguous()).transpose(1, 2)


def window_mask(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window)


def buckets_at(buckets: Tensor, distances: Tensor) -> Tensor:
    reach = len(buckets) // 2
    return buckets.to(distances.device).long()[distances.clamp(-reach, reach) + reach]


def added_to_scores(
    seen: Tensor, queries: Tensor, keys: Tensor, bias: Sequence[Tensor], dtype: torch.dtype
) -> Tensor:
    """Return the bias, or zeros, as (..., heads, queries, keys). Unseen keys get minus infinity."""
    added = seen.new_zeros((), dtype=dtype)
    if bias:  # In float32, in which its gradient is then summed.
        added = bias[0].float().T[:, buckets_at(bias[1], keys - queries[:, None])].to(dtype)
    return torch.where(seen, added, float("-inf"))


def _attend(*operands: Tensor, causal: bool, rate: float) -> Tensor:
    segments, key_segments, window, scale, seed, *bias = operands[3:]
    q, k, v = map(heads_first, operands[:3])
    if k.shape[1] < q.shape[1]:
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    queries, keys = (torch.arange(t.shape[2], device=q.device) for t in (q, k))
    seen = segments[:, None, :, None] == key_segments[:, None, None, :]
    if causal:
        seen &= window_mask(queries, keys, int(window))
    else:  # Padding may have no key of its own, and seeing nothing gives NaN.
        seen |= ~seen.any(-1, keepdim=True)
    added = added_to_scores(seen, queries, keys, bias, q.dtype)
    if rate:  # PyTorch's fused attention takes no seed.
        scores = q.float() @ k.float().mT * float(scale) + added
        factors = dropout(torch.ones_like(scores), seed, rate)
        out = (scores.softmax(-1) * factors).to(v.dtype) @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=added, scale=float(scale))
    return out.transpose(1, 2).to(operands[0].dtype)


def blank_statistics(q: Tensor) -> Tensor:
    return q.new_zeros((2, len(q), q.shape[2], q.shape[1]), dtype=torch.float32)


def _gradients(
    grad: Tensor, statistics: Tensor, *operands: Tensor, **attrs: Any
) -> Tuple[Tensor, ...]:
    given = [t.detach() for t in operands]
    leaves = [t.requires_grad_() for t in _differentiable(given)]
    with torch.enable_grad():
        again = _attend(*given, **attrs)
    return torch.autograd.grad(again, leaves, grad)


def _differentiable(operands: Sequence[Any]) -> List[Any]:
    """Return the query, the key, the value and any table of biases."""
    return [*operands[:3], *operands[_BIAS : _BIAS + 1]]


def _gradient(tape: Any, node: Node, grad: Value, _: Value) -> List[Optional[Value]]:
    out, statistics = node.outputs
    operands = out, grad, statistics, *node.inputs
    found = tape(ATTENTION_GRADIENTS_GIVEN_OUTPUT, *operands, **node.attrs)
    return [*found[:3], *[None] * (_BIAS - 3), *found[3:]]


def check_heads(q: Spec, k: Spec, bias: Sequence[Spec]) -> None:
    """Raise unless the queries, whose last axes are heads and features, suit the keys and bias."""
    (heads, features), key_heads = q.shape[-2:], k.shape[-2]
    if heads % key_heads or (features, q.dtype) != (k.shape[-1], k.dtype):
        raise ProgramError(f"Queries of {q} cannot be divided among the heads of {k}.")
    if bias:
        table, buckets = bias
        is_centred = len(buckets.shape) == 1 and buckets.shape[0] % 2 == 1
        fits = table.shape[1:] == (heads,) and table.dtype is q.dtype
        if not (fits and is_centred and buckets.dtype is dtypes.int32):
            raise ProgramError(
                f"A bias on {q} is a table with a column for each head, and an odd number of int32 "
                f"buckets, not {table} and {buckets}."
            )


def _specs(q: Spec, k: Spec, v: Spec, *others: Spec, **attrs: Any) -> List[Spec]:
    batch, length, heads, _ = q.shape
    check_heads(q, k, others[_BIAS - 3 :])
    shapes = (k.shape[:-2], *(segments.shape for segments in others[:2]))
    keys = (batch, length if attrs["causal"] else k.shape[1])
    if k != v or shapes != (keys, (batch, length), keys):
        raise ProgramError(f"{q}, {k}, {v} and segments of {shapes[1:]} do not fit together.")
    return [q, Spec((2, batch, heads, length), dtypes.float32)]


ATTENTION_GRADIENTS = Op(
    "attention_gradients",
    _gradients,
    Flow.REFUSED,
    lambda grad, statistics, *operands, **attrs: _differentiable(operands),
    host_operands=(7, 8, 9),
    fast_only=True,
)
#: The same, with the forward pass's result as a first operand. The compiler drops that, unless a
#: kernel wants it.
ATTENTION_GRADIENTS_GIVEN_OUTPUT = Op(
    "attention_gradients_given_output",
    lambda out, *operands, **attrs: _gradients(*operands, **attrs),
    Flow.REFUSED,
    lambda out, grad, statistics, *operands, **attrs: _differentiable(operands),
    host_operands=(8, 9, 10),
    fast_only=True,
)
#: In the second result a kernel may leave its softmax's statistics, for its own backward kernel.
ATTENTION = Op(
    "attention",
    lambda q, *others, **attrs: (_attend(q, *others, **attrs), blank_statistics(q)),
    _gradient,
    _specs,
    host_operands=(5, 6, 7),
    fast_only=True,
)
