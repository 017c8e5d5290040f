"""Kernels for attention over packed rows, and for one new token against the key-value cache."""

from functools import partial
from typing import Any, List, Tuple

import torch
from torch import Tensor

from ...ops.attention import ATTENTION, ATTENTION_GRADIENTS, blank_statistics
from ...ops.cache import READ_CACHE, WRITE_CACHE, spans
from ..protocol import Kernel, Operand
from .library import TYPES, Argument, Library
from .rows import mask_words

_ROOMS = 11  # how often attention.c's backward pass takes room for a head


def kernels(library: Library) -> List[Kernel]:
    def is_one_token(new: Operand, *others: Operand) -> bool:
        fits = new.shape[3] <= library.sizes.most_features
        return new.shape[1] == 1 and new.dtype in TYPES and fits

    return [
        Kernel("blocked", ATTENTION, partial(_attend, library)),
        Kernel("blocked", ATTENTION_GRADIENTS, partial(_attend_backward, library)),
        Kernel(
            "one_token",
            WRITE_CACHE,
            partial(_write_token, library),
            lambda keys, values, *new: is_one_token(*new),
            capturable=True,
        ),
        Kernel(
            "one_token", READ_CACHE, partial(_read_token, library), is_one_token, capturable=True
        ),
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
    gradients = [statistics.new_empty(t.shape) for t in operands[:3]]
    saved = grad.float().contiguous(), statistics.contiguous()
    library.call("attend_backward", *_attention(library, *operands, **attrs), *saved, *gradients)
    return tuple(gradient.to(grad.dtype) for gradient in gradients)


def _attention(library: Library, *operands: Tensor, causal: bool, rate: float) -> List[Argument]:
    """Return the fields of attention.c's `Attention`."""
    segments, key_segments, window, scale, *seed = operands[3:]
    qkv = [_evenly_strided(t.float()) for t in operands[:3]]
    (batch, queries, heads, features), keys = qkv[0].shape, qkv[1].shape[1]
    block, columns = library.sizes.query_block, library.sizes.tile_columns
    stride = _rounded_up(max(queries, keys), block) + 16
    space = _ROOMS * stride * max(_rounded_up(features, columns), block)
    return [
        *qkv,
        *(t.int().contiguous() for t in (segments, key_segments)),
        scale.float(),
        qkv[0].new_empty(space * torch.get_num_threads()),
        *(batch, queries, keys, heads, features),
        max(1, int(window)) if causal else 0,
        *(t.stride(1) for t in qkv),
        space,
        *(mask_words(seed[0], rate) if seed else [0] * 4),
    ]


def _evenly_strided(t: Tensor) -> Tensor:
    """Make each token contiguous, and one stride lead to the next, across rows too."""
    by_row, by_token, *within_token = t.stride()
    is_even = by_row == by_token * t.shape[1] and within_token == [t.shape[3], 1]
    return t if is_even else t.new_empty(t.shape).copy_(t)


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _write_token(
    library: Library,
    keys: Tensor,
    values: Tensor,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
    positions: Tensor,
) -> Tuple[Tensor, Tensor]:
    k, v = library.contiguous_tokens(k), library.contiguous_tokens(v)
    cache = [library.contiguous(t) for t in (keys, values, slots, positions)]
    _call_on_cache(library, "write_token", cache, k, v, k.stride(0), v.stride(0))
    for written, original in zip(cache, (keys, values)):
        if written is not original:
            library.copy(written, original)
    return keys, values


def _read_token(library: Library, q: Tensor, *others: Tensor) -> Tensor:
    q, out = library.contiguous_tokens(q), q.new_empty(q.shape)
    cache, (window, scale) = [library.contiguous(t) for t in others[:4]], others[4:]
    _call_on_cache(library, "read_token", cache, q, q.stride(0), window, scale, out)
    return out


def _call_on_cache(library: Library, name: str, cache: List[Tensor], *others: Argument) -> None:
    """`cache` is the keys, the values, the slots and the positions."""
    keys, _, slots, positions = cache
    if library.call(name, *cache, slots.shape[0], *keys.shape, TYPES[keys.dtype], *others):
        spans(keys, slots, positions)  # It raises, and names the place that is outside the cache.
