"""Attention over packed rows, and over a cache. Scores never leave float32."""

import functools
from typing import Any, Dict, Iterator, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .matmul import computable


@functools.lru_cache(maxsize=None)
def has_flash_backward() -> bool:
    """Whether PyTorch's private CPU kernels exist, and take a mask beside `is_causal`."""
    try:
        ones = torch.ones(1, 1, 2, 2)
        out, log_totals = _flash(ones, ones, ones, is_causal=True, attn_mask=ones)
        _flash_backward(ones, ones, ones, ones, out, log_totals, 0.0, True, attn_mask=ones)
    except (AttributeError, RuntimeError):
        return False
    return True


def _flash(*args: Any, **options: Any) -> Tuple[Tensor, Tensor]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*args, **options)


def _flash_backward(*args: Any, **options: Any) -> Tuple[Tensor, ...]:
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(*args, **options)


def _by_head(t: Tensor) -> Tensor:
    wide = computable(t)
    return (wide if wide.stride(-1) == 1 else wide.contiguous()).transpose(1, 2)


def _visible(queries: Tensor, keys: Tensor, window: int) -> Tensor:
    distance = queries[:, None] - keys
    return (distance >= 0) & (distance < window)


def _options(
    q: Tensor, segments: Tensor, window: Tensor, scale: Tensor, keys: Optional[Tensor] = None
) -> Tuple[bool, Dict[str, Any]]:
    """Whether attention is causal, which lets a kernel skip blocks, and what each token sees."""
    seen = segments[:, None, :, None] == (segments if keys is None else keys)[:, None, None, :]
    if keys is None:
        places = torch.arange(segments.shape[1], device=q.device)
        seen &= _visible(places, places, int(window))
    else:  # Padding may have no key of its own, and seeing nothing gives NaN.
        seen |= ~seen.any(-1, keepdim=True)
    mask = q.new_zeros(seen.shape).masked_fill_(~seen, float("-inf"))
    return keys is None, {"attn_mask": mask, "scale": float(scale)}


def attend(q: Tensor, k: Tensor, v: Tensor, *extent: Tensor) -> Tuple[Tensor, Tensor]:
    """`extent` is what `_options` takes. The second result serves `attend_backward`."""
    heads = _by_head(q), _by_head(k), _by_head(v)
    causal, options = _options(heads[0], *extent)
    if q.is_cpu and has_flash_backward():
        out, log_totals = _flash(*heads, is_causal=causal, **options)
    else:
        out = F.scaled_dot_product_attention(*heads, **options)
        log_totals = out.new_zeros(out.shape[:3], dtype=torch.float32)
    return out.transpose(1, 2).to(q.dtype), log_totals


def attend_backward(
    grad: Tensor, out: Tensor, log_totals: Tensor, q: Tensor, k: Tensor, v: Tensor, *extent: Tensor
) -> Tuple[Tensor, ...]:
    heads = _by_head(q), _by_head(k), _by_head(v)
    causal, options = _options(heads[0], *extent)
    if q.is_cpu and has_flash_backward():
        saved = (*heads, _by_head(out), log_totals)
        gradients = _flash_backward(_by_head(grad), *saved, 0.0, causal, **options)
    else:
        with torch.enable_grad():
            query, key, value = (t.detach().requires_grad_() for t in heads)
            again = F.scaled_dot_product_attention(query, key, value, **options)
        gradients = torch.autograd.grad(again, (query, key, value), _by_head(grad))
    return tuple(gradient.transpose(1, 2).to(q.dtype) for gradient in gradients)


def write_cache(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor, positions: Tensor
) -> Tuple[Tensor, Tensor]:
    for row, slot, start, end in _spans(keys, slots, positions):
        if start < end:
            _run_of(keys, slot, start, end).copy_(_run_of(k, row, 0, end - start))
            _run_of(values, slot, start, end).copy_(_run_of(v, row, 0, end - start))
    return keys, values


def read_cache(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    window: Tensor,
    scale: Tensor,
) -> Tensor:
    """Each sequence reads only as much of its slot as its window can see."""
    reach, factor, length = int(window.item()), scale.item(), q.shape[1]
    outs = []
    for row, slot, start, end in _spans(keys, slots, positions):
        if start == end:
            outs.append(torch.zeros_like(q[:1]))
            continue
        first, mask = max(0, start - reach + 1), None
        if length > 1:
            span = torch.arange(first, start + length, device=q.device)
            mask = _visible(span[-length:].clamp(max=end - 1), span[: end - first], reach)
        out = F.scaled_dot_product_attention(
            computable(_run_of(q, row, 0, length)),
            computable(_run_of(keys, slot, first, end)),
            computable(_run_of(values, slot, first, end)),
            attn_mask=mask,
            scale=factor,
        )
        outs.append(out.transpose(1, 2).to(q.dtype))
    return torch.cat(outs) if len(outs) > 1 else outs[0]


def _spans(keys: Tensor, slots: Tensor, positions: Tensor) -> Iterator[Tuple[int, int, int, int]]:
    """Each sequence's row, its slot, and where its real tokens start and end."""
    for row, (slot, places) in enumerate(zip(slots.tolist(), positions.tolist())):
        start, end = places[0], places[0] + len(places) - places.count(-1)
        if start < end and not (0 <= slot < len(keys) and start >= 0 and end <= keys.shape[1]):
            raise IndexError(f"The cache has no places {start} to {end} in slot {slot}.")
        yield row, slot, start, end


def _run_of(t: Tensor, row: int, start: int, end: int) -> Tensor:
    """`t[row : row + 1, start:end].transpose(1, 2)` in one call: decoding pays for each."""
    (_, _, heads, features), (by_row, by_place, by_head, by_feature) = t.shape, t.stride()
    return t.as_strided(
        (1, heads, end - start, features),
        (by_row, by_head, by_place, by_feature),
        t.storage_offset() + row * by_row + start * by_place,
    )
