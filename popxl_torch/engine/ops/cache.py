"""Ops on a cache of keys and values, each (slots, capacity, heads, features).

Each sequence names its slot and its consecutive positions, which end in -1 where it is padded.
"""

from typing import List, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Op, ProgramError, Spec
from .attention import heads_first, window_mask


def _write(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor, slots: Tensor, positions: Tensor
) -> Tuple[Tensor, Tensor]:
    for row, slot, start, end in spans(keys, slots, positions):
        keys[slot, start:end], values[slot, start:end] = (
            k[row, : end - start],
            v[row, : end - start],
        )
    return keys, values


def _read(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
    positions: Tensor,
    window: Tensor,
    scale: Tensor,
) -> Tensor:
    """Attend from each sequence to the part of its slot that its window covers."""
    reach, length, out = int(window), q.shape[1], torch.zeros_like(q)
    for row, slot, start, end in spans(keys, slots, positions):
        first, mask = max(0, start - reach + 1), None
        if length > 1:
            span = torch.arange(first, end, device=q.device)
            mask = window_mask(span[start - end :], span, reach)
        query = heads_first(q[row, None, : end - start])
        key, value = (heads_first(held[slot, None, first:end]) for held in (keys, values))
        seen = F.scaled_dot_product_attention(query, key, value, mask, scale=float(scale))
        out[row, : end - start] = seen[0].transpose(0, 1)
    return out


def spans(keys: Tensor, slots: Tensor, positions: Tensor) -> List[Tuple[int, int, int, int]]:
    """Return the row, slot, start and end of each sequence that has real tokens."""
    found = []
    for row, (slot, places) in enumerate(zip(slots.tolist(), positions.tolist())):
        start, end = places[0], places[0] + len(places) - places.count(-1)
        if start < end:
            if not (0 <= slot < len(keys) and start >= 0 and end <= keys.shape[1]):
                raise IndexError(f"The cache has no places {start} to {end} in slot {slot}.")
            found.append((row, slot, start, end))
    return found


def _check_cache(held: Sequence[Spec], new: Sequence[Spec], places: Sequence[Spec]) -> None:
    """Raise unless the specs fit together, since a C kernel trusts them.

    `places` is the slots, the positions, and any window and scale.
    """
    (batch, length), keys = new[0].shape[:2], held[0]
    expected = [
        *[keys] * len(held),
        *[Spec((batch, length, *keys.shape[2:]), keys.dtype)] * len(new),
        *(Spec(shape, dtypes.int32) for shape in ((batch,), (batch, length), ())),
        Spec((), dtypes.float32),
    ]
    for given, wanted in zip([*held, *new, *places], expected):
        if given != wanted:
            raise ProgramError(f"A cache of {keys} goes with {wanted}, not with {given}.")


def _written_specs(*operands: Spec) -> Sequence[Spec]:
    _check_cache(operands[:2], operands[2:4], operands[4:])
    return operands[:2]


def _read_specs(*operands: Spec) -> Sequence[Spec]:
    _check_cache(operands[1:3], operands[:1], operands[3:])
    return operands[:1]


WRITE_CACHE = Op(
    "write_cache",
    _write,
    Flow.REFUSED,
    _written_specs,
    mutates=2,
    host_operands=(4, 5),
    fast_only=True,
)
READ_CACHE = Op(
    "read_cache", _read, Flow.REFUSED, _read_specs, host_operands=(3, 4, 5, 6), fast_only=True
)
