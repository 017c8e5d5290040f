"""Attention in plain PopXL, for IPUs. `kernels` says what each function computes."""

from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
import popxl_addons as addons
from popxl import Tensor, ops
from popxl.transforms.autodiff import GradGraphInfo

from .parallel.loss import IMPOSSIBLE


class DistanceBias(NamedTuple):
    """What is added to a score, by the distance from the query to the key."""

    table: Tensor  # (buckets, heads)
    #: The bucket of each distance from -reach to reach. Further keys count as at the reach.
    buckets: Tuple[int, ...]

    def at(self, behind: Tensor, longest: int) -> Tensor:
        """Return (..., heads) biases, for keys that lie at most `longest` behind or ahead."""
        reach = len(self.buckets) // 2
        line = np.array(self.buckets)[
            np.arange(longest, -longest - 1, -1).clip(-reach, reach) + reach
        ]
        by_distance = ops.gather(ops.cast(self.table, popxl.float32), popxl.constant(line))
        return ops.gather(by_distance, behind + longest, zero_OOR=True)


class Sequences(NamedTuple):
    """Whose the tokens of a step are. Each sequence's follow those of the one before."""

    page_table: Tensor  # (sequences, pages), each sequence's pages in order
    query_starts: (
        Tensor  # each one's first token, and then the end of the last. Others are padding.
    )
    lengths: Tensor  # with those tokens

    @classmethod
    def unpack(cls, table: Tensor) -> "Sequences":
        """Read rows of the end of a sequence's tokens, its length, and then its pages."""
        starts = ops.concat([popxl.constant([0]), table[:, 0]])
        return cls(table[:, 2:], starts, table[:, 1])


def over_rows(
    qkv: Sequence[Tensor],
    segments: Tensor,
    window: Tensor,
    scale: Tensor,
    key_segments: Optional[Tensor],
    dropout: Optional[Tuple[Tensor, float]],
    bias: Optional[DistanceBias],
    pieces: int,
) -> Tensor:
    (q, k, v), (seed, rate), (table, buckets) = qkv, dropout or (None, 0.0), bias or (None, ())
    causal, keys = key_segments is None, segments if key_segments is None else key_segments
    fixed = rate, causal, buckets
    if pieces == 1:
        return _attend_piece(q, k, v, table, segments, keys, window, scale, seed, 0, *fixed)
    length = segments.shape[1]
    size = -(-length // pieces)
    results: List[Tensor] = []
    for start in range(0, length, size):
        own = slice(start, min(start + size, length))
        seen = slice(own.stop if causal else keys.shape[1])  # later keys are hidden anyway
        own_seed = None
        if seed is not None:
            own_seed, seed = ops.split_random_seed(seed)
        given = [q[:, own], k[:, seen], v[:, seen], table, segments[:, own], keys[:, seen]]
        given += [window, scale, own_seed]
        graph = popxl.gir().create_graph(_attend_piece, *given, start, *fixed)
        results += ops.call(graph, *(t for t in given if t is not None))
    return ops.concat(results, axis=1)


def recomputed_pieces(graph: popxl.Graph) -> Dict[popxl.Graph, GradGraphInfo]:
    """Return `autodiff` infos that recompute the scores of each attention piece in `graph`."""
    infos = {}
    for piece in graph.called_graphs:
        if piece.name.startswith(_attend_piece.__name__):
            required = [t for t in piece.inputs[:4] if t.dtype.is_floating_point]
            gradient = addons.autodiff(piece, piece.outputs[:1], required)
            infos[piece] = addons.recompute_graph(gradient).grad_graph_info
    return infos


def _attend_piece(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Optional[Tensor],
    segments: Tensor,
    key_segments: Tensor,
    window: Tensor,
    scale: Tensor,
    seed: Optional[Tensor],
    start: int,
    rate: float,
    causal: bool,
    buckets: Tuple[int, ...],
) -> Tensor:
    """The queries are those of the tokens from `start` on."""
    (batch, count), length = segments.shape, key_segments.shape[1]
    visible = ops.equal(
        segments.reshape((batch, count, 1)), key_segments.reshape((batch, 1, length))
    )
    own = popxl.constant(np.arange(start, start + count).reshape(1, count, 1))
    behind = own - popxl.constant(np.arange(length))
    if causal:
        visible = visible & _in_window(behind, window)
    biases = None if table is None else DistanceBias(table, buckets).at(behind, length)
    return _attend([q, k, v], visible, scale, biases, None if seed is None else (seed, rate))


def write_pages(
    cache: Sequence[Tensor], new: Sequence[Tensor], sequences: Sequences
) -> Sequence[Tensor]:
    (pages, size, heads, features), tokens = cache[0].shape, new[0].shape[0]
    owners, positions = _owners_and_positions(sequences, tokens)
    places = sequences.page_table.reshape((-1, 1)) * size + popxl.constant(np.arange(size))
    width = places.nelms // sequences.lengths.nelms
    rows = ops.gather(places.flatten(), owners * width + positions, zero_OOR=True)
    is_real = ops.greater(positions, popxl.constant(-1))
    rows = ops.where(is_real, rows, popxl.constant(pages * size - 1))
    indices = rows.reshape((tokens, 1)) + ops.init((tokens, heads * features), popxl.int32)
    written = []
    for stored, added in zip(cache, new):
        flat = stored.reshape((-1, heads * features))
        updated = ops.scatter(flat, indices, added.reshape(indices.shape)).reshape(stored.shape)
        ops.var_updates.copy_var_update_(stored, updated)
        written.append(updated)
    return written


def over_pages(
    query: Tensor,
    cache: Sequence[Tensor],
    sequences: Sequences,
    window: Tensor,
    scale: Tensor,
    bias: Optional[DistanceBias],
) -> Tensor:
    """A lone sequence's pages are gathered once. Otherwise they are gathered for each token."""
    table, _, lengths = sequences
    owners, positions = _owners_and_positions(sequences, query.shape[0])
    if lengths.nelms > 1:
        table, lengths = (ops.gather(t, owners, zero_OOR=True) for t in (table, lengths))
    (rows, width), (_, size, *head) = table.shape, cache[0].shape
    held = popxl.constant(np.arange(width * size))
    # What was never written may be anything, and a weight of zero would not cancel a NaN.
    filled = ops.greater(lengths.reshape((rows, 1)), held).reshape((rows, -1, 1, 1))
    gathered = (ops.gather(stored, table).reshape((rows, -1, *head)) for stored in cache)
    seen = [ops.where(filled, t, popxl.constant(0, query.dtype)) for t in gathered]
    behind = positions.reshape((rows, -1, 1)) - held
    biases = bias.at(behind, held.nelms) if bias else None
    qkv = [query.reshape((rows, -1, *query.shape[1:])), *seen]
    return _attend(qkv, _in_window(behind, window), scale, biases, None).reshape(query.shape)


def _owners_and_positions(sequences: Sequences, tokens: int) -> Tuple[Tensor, Tensor]:
    """Return each token's sequence and its position there, which for padding is negative."""
    numbers, ends = popxl.constant(np.arange(tokens)), sequences.query_starts[1:]
    have_ended = ops.greater(numbers.reshape((tokens, 1)) + 1, ends)
    owners = ops.sum(ops.cast(have_ended, popxl.int32), axis=1)
    positions = numbers + ops.gather(sequences.lengths - ends, owners, zero_OOR=True)
    is_real = ops.greater(popxl.constant(ends.nelms), owners)
    return owners, ops.where(is_real, positions, popxl.constant(-1))


def _in_window(behind: Tensor, window: Tensor) -> Tensor:
    return ops.greater(behind, popxl.constant(-1)) & ops.greater(window, behind)


def _attend(
    qkv: Sequence[Tensor],
    visible: Tensor,
    scale: Tensor,
    biases: Optional[Tensor],
    dropout: Optional[Tuple[Tensor, float]],
) -> Tensor:
    """`visible` is (batch, queries, keys), and `biases` has a further axis of heads."""
    q, k, v = (t.transpose((0, 2, 1, 3)) for t in qkv)
    (batch, heads, queries, _), groups = q.shape, k.shape[1]
    # The query heads that share a key head become further queries of that head.
    by_head, by_group = (batch, heads, queries, -1), (batch, groups, heads // groups * queries, -1)
    # In float32, since GPT-Neo's unscaled scores overflow float16.
    q, k = ops.cast(q, popxl.float32).reshape(by_group), ops.cast(k, popxl.float32)
    scores = (
        ops.matmul(q, k.transpose((0, 1, 3, 2)), partials_type="float").reshape(by_head) * scale
    )
    if biases is not None:
        scores = scores + biases.transpose((0, 3, 1, 2))
    visible = visible.reshape((visible.shape[0], 1, *visible.shape[1:]))
    weights = ops.softmax(ops.where(visible, scores, popxl.constant(IMPOSSIBLE)), axis=3)
    if dropout:
        weights = ops.dropout(weights, *dropout)
    out = ops.cast(weights, v.dtype).reshape(by_group) @ v
    return out.reshape(by_head).transpose((0, 2, 1, 3))
