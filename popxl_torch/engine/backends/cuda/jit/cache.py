"""Write to the paged cache, and attend to it."""

import triton
import triton.language as tl

from .access import load, own_block, store
from .scores import LOWEST, biased, product, softmax_step


@triton.jit
def _owner(starts, number, GROUP: tl.constexpr, ROWS: tl.constexpr, SPARE: tl.constexpr):
    """Return the last sequence s with `starts[s] * GROUP // ROWS + s * SPARE <= number`, or 0."""
    count, found = starts.shape[0] - 1, 0
    for first in range(1, count, 128):
        some = first + tl.arange(0, 128)
        is_before = load(starts, (some,)) * GROUP // ROWS + some * SPARE <= number
        found += tl.sum((is_before & (some < count)).to(tl.int32), 0)
    return found


@triton.jit
def write(keys, values, k, v, table, starts, lengths, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    token, heads, features = tl.program_id(0), own_block(1, HEADS)[:, None], tl.arange(0, WIDTH)
    sequence = _owner(starts, token, 1, 1, 0)
    first, end = load(starts, (sequence,)), load(starts, (sequence + 1,))
    position, size = load(lengths, (sequence,)) - (end - token), keys.shape[1]
    if (first <= token) & (token < end) & (position >= 0) & (position < table.shape[1] * size):
        page = load(table, (sequence, position // size))
        new, place = (token, heads, features), (page, position % size, heads, features)
        store(keys, place, load(k, new), page >= 0)
        store(values, place, load(v, new), page >= 0)


@triton.jit
def attend(
    q,
    keys,
    values,
    table,
    starts,
    lengths,
    window,
    scale,
    biases,
    buckets,
    parts,
    log_sums,
    GROUP: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Attend from one tile of a sequence's queries to one part of the keys that they see.

    A row is a token and one of the heads that share this key head. Each sequence has a spare tile,
    so that its first tile follows from its first token.
    """
    tile, key_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    sequence = _owner(starts, tile, GROUP, ROWS, 1)
    first, length = load(starts, (sequence,)), load(lengths, (sequence,))
    count = load(starts, (sequence + 1,)) - first
    first_row = (tile - first * GROUP // ROWS - sequence) * ROWS
    if (first_row < 0) | (first_row >= count * GROUP) | (length < count):
        return
    rows, features = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    tokens, heads, is_real = (
        first + rows // GROUP,
        key_head * GROUP + rows % GROUP,
        rows < count * GROUP,
    )
    positions = (length - count + rows // GROUP)[:, None]
    reach, factor = tl.load(window.pointer), tl.load(scale.pointer)

    begin = tl.maximum(length - count + first_row // GROUP - reach + 1, 0)
    end = tl.minimum(length - count + (first_row + ROWS - 1) // GROUP + 1, length)
    share = tl.cdiv(end - begin, parts.shape[2] * KEYS) * KEYS
    begin += split * share
    end = tl.minimum(begin + share, end)

    queries = load(q, (tokens[:, None], heads[:, None], features))
    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.full([ROWS], 0, tl.float32)
    out = tl.full([ROWS, WIDTH], 0, tl.float32)
    for start in range(begin, end, KEYS):
        places = start + tl.arange(0, KEYS)
        pages = load(table, (sequence, places // PAGE))
        index = (pages[:, None], (places % PAGE)[:, None], key_head, features)
        is_held = ((places < end) & (pages >= 0))[:, None]  # The rest of a page may hold NaN.
        scores = product(queries, tl.trans(load(keys, index, is_held))) * factor
        distances = places[None, :] - positions
        scores = biased(scores, biases, buckets, distances, heads[:, None])
        seen = (distances <= 0) & (distances > -reach) & (places < end)[None, :]
        weights, decay, top, total = softmax_step(tl.where(seen, scores, float("-inf")), top, total)
        out = product(weights, load(values, index, is_held), out * decay)
    is_real = is_real & (total != 0)
    total = tl.where(is_real, total, 1.0)
    index = (tokens[:, None], heads[:, None], split, features)
    store(parts, index, out / total[:, None], is_real[:, None])
    store(log_sums, (tokens, heads, split), top + tl.log(total), is_real)


@triton.jit
def merge(parts, log_sums, out, SPLITS: tl.constexpr, WIDTH: tl.constexpr):
    """Weigh each part by its share of the softmax. Padding has no parts, and gives zeros."""
    token, head = tl.program_id(0), tl.program_id(1)
    splits, features = tl.arange(0, SPLITS), tl.arange(0, WIDTH)
    logs = tl.where(splits < parts.shape[2], load(log_sums, (token, head, splits)), float("-inf"))
    weights = tl.exp(logs - tl.maximum(tl.max(logs, 0), LOWEST))[:, None]
    found = load(parts, (token, head, splits[:, None], features[None, :]), weights != 0)
    total = tl.maximum(tl.sum(weights, 0), 1.0)
    store(out, (token, head, features), tl.sum(found * weights, 0) / total)
