"""Ops on a paged cache of keys and values, each (pages, page size, heads, features).

The tokens of a step are ragged: those of several sequences, one after another. Three operands say
whose they are. `page_table` has each sequence's pages in order, `query_starts` the place of its
first token and then the end of the last sequence, and `lengths` its length with those tokens.
Tokens beyond that end are padding, as are those of a sequence of length 0.
"""

from typing import List, NamedTuple, Sequence, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Op, ProgramError, Spec
from .attention import added_to_scores, check_heads, heads_first, window_mask


class Span(NamedTuple):
    """One sequence's part in a step."""

    tokens: slice
    positions: range
    pages: List[int]


def spans(keys: Tensor, count: int, table: Tensor, starts: Tensor, lengths: Tensor) -> List[Span]:
    """Return the sequences that have any of the `count` tokens. Raise if one does not fit."""
    found, edges, size = [], starts.tolist(), keys.shape[1]
    for number, (first, end, length) in enumerate(zip(edges, edges[1:], lengths.tolist())):
        if not 0 <= first <= end <= count:
            raise IndexError(f"query_starts must rise from 0 to at most {count}, unlike {edges}.")
        if first == end or not length:
            continue
        pages = table[number, : -(-length // size)].tolist()
        positions = range(length - (end - first), length)
        is_held = positions.start >= 0 and length <= size * len(pages)
        if not (is_held and 0 <= min(pages) <= max(pages) < len(keys)):
            raise IndexError(
                f"The cache has no places {positions.start} to {length} in the pages {pages}."
            )
        found.append(Span(slice(first, end), positions, pages))
    return found


def _write(
    keys: Tensor, values: Tensor, k: Tensor, v: Tensor, *sequences: Tensor
) -> Tuple[Tensor, Tensor]:
    size = keys.shape[1]
    places = [
        (token, span.pages[position // size], position % size)
        for span in spans(keys, len(k), *sequences)
        for token, position in enumerate(span.positions, span.tokens.start)
    ]
    tokens, pages, offsets = torch.tensor(places, dtype=torch.long, device=k.device).view(-1, 3).T
    keys[pages, offsets], values[pages, offsets] = k[tokens], v[tokens]
    return keys, values


def _read(q: Tensor, keys: Tensor, values: Tensor, *others: Tensor) -> Tensor:
    out = torch.zeros_like(q)
    for span in spans(keys, len(q), *others[:3]):
        out[span.tokens] = attend_span(q[span.tokens], keys, values, span, *others[3:])
    return out


def attend_span(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    span: Span,
    window: Tensor,
    scale: Tensor,
    *bias: Tensor,
) -> Tensor:
    """Attend from one sequence's tokens to the part of its pages that their windows cover."""
    (_, size, heads, features), reach = keys.shape, int(window)
    first, end = max(0, span.positions.start - reach + 1), span.positions.stop
    pages = torch.tensor(span.pages[first // size :], device=q.device)
    seen = slice(first % size, first % size + end - first)
    k, v = (heads_first(t.index_select(0, pages).flatten(0, 1)[None, seen]) for t in (keys, values))
    places = torch.arange(first, end, device=q.device)
    own = places[-len(q) :]
    added = added_to_scores(window_mask(own, places, reach), own, places, bias, k.dtype)
    # The query heads that share a key head become further queries of that head.
    group = q.shape[1] // heads
    query = heads_first(q[None]).reshape(1, heads, -1, features)
    added = added.reshape(1, heads, -1, len(places)) if bias else added.repeat(group, 1)
    out = F.scaled_dot_product_attention(query, k, v, added, scale=float(scale))
    return out.reshape(-1, len(q), features).transpose(0, 1)


def _require(given: Sequence[Spec], expected: Sequence[Spec], keys: Spec) -> None:
    """Raise unless the specs are as expected, since a C kernel trusts them."""
    for spec, wanted in zip(given, expected):
        if spec != wanted:
            raise ProgramError(f"A cache of {keys} goes with {wanted}, not with {spec}.")


def _sequence_specs(table: Spec) -> List[Spec]:
    count, width = (*table.shape, 1, 1)[:2]
    return [Spec(shape, dtypes.int32) for shape in ((count, width), (count + 1,), (count,))]


def _written_specs(keys: Spec, *others: Spec) -> Sequence[Spec]:
    new = Spec((*others[1].shape[:1], *keys.shape[2:]), keys.dtype)
    _require(others, [keys, new, new, *_sequence_specs(others[3])], keys)
    return keys, keys


def _read_specs(q: Spec, keys: Spec, *others: Spec) -> Sequence[Spec]:
    if (len(q.shape), len(keys.shape)) != (3, 4):
        raise ProgramError(f"A cache of {keys} goes with (tokens, heads, features), not with {q}.")
    check_heads(q, keys, others[6:])
    scalars = Spec((), dtypes.int32), Spec((), dtypes.float32)
    _require(others, [keys, *_sequence_specs(others[1]), *scalars], keys)
    return [q]


WRITE_PAGES = Op(
    "write_pages",
    _write,
    Flow.REFUSED,
    _written_specs,
    mutates=2,
    host_operands=(4, 5, 6),
    fast_only=True,
)
#: After the sequences come the window, the scale, and perhaps a bias as in `ATTENTION`.
PAGED_ATTENTION = Op(
    "paged_attention",
    _read,
    Flow.REFUSED,
    _read_specs,
    host_operands=(3, 4, 5, 6, 7),
    fast_only=True,
)
