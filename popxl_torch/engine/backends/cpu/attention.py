"""Kernels for attention over packed rows."""

import math
from functools import partial
from typing import Any, List, Tuple

import torch
from torch import Tensor

from ...ops.attention import ATTENTION, ATTENTION_GRADIENTS, blank_statistics, buckets_at
from ..protocol import Kernel
from .library import Argument, Library
from .rows import mask_words

_ROOMS = 11  # how often attention.c's backward pass takes room for a head


def kernels(library: Library) -> List[Kernel]:
    return [
        Kernel("blocked", ATTENTION, partial(_attend, library)),
        Kernel("blocked", ATTENTION_GRADIENTS, partial(_attend_backward, library)),
    ]


def _attend(library: Library, *operands: Tensor, **attrs: Any) -> Tuple[Tensor, Tensor]:
    q = operands[0]
    statistics = blank_statistics(q)
    out = statistics.new_empty(q.shape)
    library.call("attend", *_attention(library, *operands, **attrs), out, statistics)
    return out.to(q.dtype), statistics


def _attend_backward(
    library: Library, grad: Tensor, statistics: Tensor, *operands: Tensor, **attrs: Any
) -> Tuple[Tensor, ...]:
    (batch, _, heads, features), keys = grad.shape, operands[1].shape[1]
    turns, key_heads = _turns(library, grad), operands[1].shape[2]
    by_task = turns, batch, keys, key_heads, heads // key_heads, features
    of_qkv = [statistics.new_empty(shape) for shape in (grad.shape, by_task, by_task)]
    saved, bias = (grad.float().contiguous(), statistics.contiguous()), operands[8:]
    buckets = _buckets_in_line(library, *operands) if bias else None
    rows = turns * batch
    of_lines = None if buckets is None else statistics.new_zeros((rows, heads, len(buckets)))
    fields = _attention(library, *operands, **attrs)
    library.call("attend_backward", *fields, *saved, *of_qkv, of_lines)
    of_qkv[1:] = [_summed(_summed(t, 4), 0) for t in of_qkv[1:]]
    if buckets is not None and of_lines is not None:
        of_qkv.append(of_lines.new_zeros(bias[0].shape).index_add_(0, buckets, of_lines.sum(0).T))
    return tuple(gradient.to(grad.dtype) for gradient in of_qkv)


def _summed(t: Tensor, axis: int) -> Tensor:
    return t.squeeze(axis) if t.shape[axis] == 1 else t.sum(axis)


def _turns(library: Library, q: Tensor) -> int:
    """Return how many tasks share a head. Each copies its keys, so they are few."""
    batch, queries, heads, _ = q.shape
    count, threads = max(1, batch * heads), torch.get_num_threads()
    turns = max(1, threads // count)
    if turns * count < 3 / 4 * threads:  # Rather than leave so many idle, give each up to two.
        turns = 2 * threads // count
    return max(1, min(turns, math.ceil(queries / library.sizes.query_block)))


def _buckets_in_line(library: Library, q: Tensor, k: Tensor, *others: Tensor) -> Tensor:
    """Return the bucket of each distance that attention.c may read, padding included."""
    end = _rounded_up(k.shape[1], library.sizes.query_block)
    return buckets_at(others[-1], torch.arange(1 - q.shape[1], end, device=q.device))


def _attention(library: Library, *operands: Tensor, causal: bool, rate: float) -> List[Argument]:
    """Return the fields of attention.c's `Attention`."""
    segments, key_segments, window, scale, seed, *bias = operands[3:]
    qkv = [_evenly_strided(t.float()) for t in operands[:3]]
    (batch, queries, heads, features), (keys, key_heads) = qkv[0].shape, qkv[1].shape[1:3]
    lines = bias[0].float()[_buckets_in_line(library, *operands)].T.contiguous() if bias else None
    block, columns = library.sizes.query_block, library.sizes.tile_columns
    stride = _rounded_up(max(queries, keys), block) + 16
    space = _ROOMS * stride * max(_rounded_up(features, columns), block)
    return [
        *qkv,
        *(t.int().contiguous() for t in (segments, key_segments)),
        scale.float(),
        lines,
        qkv[0].new_empty(space * torch.get_num_threads()),
        *(batch, queries, keys, heads, key_heads, features, 0 if lines is None else lines.shape[1]),
        max(1, int(window)) if causal else 0,
        *(t.stride(1) for t in qkv),
        space,
        _turns(library, qkv[0]),
        *(mask_words(seed, rate) if rate else [0] * 4),
    ]


def _evenly_strided(t: Tensor) -> Tensor:
    """Make each token contiguous, and one stride lead to the next, across rows too."""
    by_row, by_token, *within_token = t.stride()
    is_even = by_row == by_token * t.shape[1] and within_token == [t.shape[3], 1]
    return t if is_even else t.new_empty(t.shape).copy_(t)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
