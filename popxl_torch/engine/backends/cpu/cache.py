"""A cache of keys and values, each (slots, capacity, heads, features).

Each sequence names its slot and its consecutive positions, which end in -1 where it is padded.
"""

from typing import Iterator, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from . import compiled
from .attention import by_head, within

# As in cache.c.
_LANES, _MOST_FEATURES = 8, 512


def write(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor, positions: Tensor
) -> Tuple[Tensor, Tensor]:
    batch, _, heads, features = k.shape
    kernel = _suits(k, keys, values) and compiled.kernel("cache", "write_token")
    if kernel and v.stride()[2:] == (features, 1):
        size, places = k.element_size(), (slots.contiguous(), positions.contiguous())
        sizes = heads * features * size, k.stride(0) * size, v.stride(0) * size
        if not kernel(keys, values, k, v, *places, batch, *keys.shape[:2], *sizes):
            return keys, values
    for row, slot, start, end in _spans(keys, slots, positions):
        keys[slot, start:end], values[slot, start:end] = (
            k[row, : end - start],
            v[row, : end - start],
        )
    return keys, values


def read(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    window: Tensor,
    scale: Tensor,
) -> Tensor:
    """Each sequence reads only as much of its slot as its window can see."""
    kernel = _suits(q, keys, values) and compiled.kernel("cache", "read_token")
    if kernel:
        out = q.new_empty(q.shape, dtype=torch.float32)
        places = slots.contiguous(), positions.contiguous()
        sizes = q.shape[0], *keys.shape, q.stride(0), compiled.TYPES[q.dtype]
        if not kernel(q, keys, values, *places, window, scale, out, *sizes):
            return out if q.dtype is torch.float32 else out.to(q.dtype)
    reach, length, out = int(window), q.shape[1], torch.zeros_like(q)
    for row, slot, start, end in _spans(keys, slots, positions):
        first, mask = max(0, start - reach + 1), None
        if length > 1:
            span = torch.arange(first, end, device=q.device)
            mask = within(span[start - end :], span, reach)
        query = by_head(q[row, None, : end - start])
        key, value = (by_head(held[slot, None, first:end]) for held in (keys, values))
        seen = F.scaled_dot_product_attention(query, key, value, mask, scale=float(scale))
        out[row, : end - start] = seen[0].transpose(0, 1)
    return out


def _suits(new: Tensor, keys: Tensor, values: Tensor) -> bool:
    """Whether cache.c can do the work. It leaves a place outside the cache to `_spans`."""
    _, length, _, features = new.shape
    return (
        length == 1
        and new.is_cpu
        and features % _LANES == 0
        and features <= _MOST_FEATURES
        and new.stride()[2:] == (features, 1)
        and keys.is_contiguous()
        and values.is_contiguous()
    )


def _spans(keys: Tensor, slots: Tensor, positions: Tensor) -> Iterator[Tuple[int, int, int, int]]:
    """For each sequence that has real tokens: its row, its slot, and where they start and end."""
    for row, (slot, places) in enumerate(zip(slots.tolist(), positions.tolist())):
        start, end = places[0], places[0] + len(places) - places.count(-1)
        if start < end:
            if not (0 <= slot < len(keys) and start >= 0 and end <= keys.shape[1]):
                raise IndexError(f"The cache has no places {start} to {end} in slot {slot}.")
            yield row, slot, start, end
