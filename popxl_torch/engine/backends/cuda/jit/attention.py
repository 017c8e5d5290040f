"""Attention over packed rows, a tile of scores at a time, forwards and backwards.

`statistics` holds each query's log-sum-exp, and then 1 if it has no key of its segment. Such a
query sees all keys, as in the plain form. The backward pass has a kernel for the queries and one
for the keys, so that no sum is atomic and every run gives the same result. A program has `OWN`
tokens of one side, and takes `OTHER` of the other side at a time.
"""

import triton
import triton.language as tl

from .access import load, load_wide, store
from .pointwise import is_dropped
from .scores import LOWEST, biased, buckets_at, product, softmax_step

_kernel = triton.jit(do_not_specialize=["window", "first_key", "second_key", "threshold"])


@triton.jit
def _narrowed(begin, end, segments, row, own):
    """Narrow a range of places to those whose segments may be among `own`."""
    low, high, first, last = tl.min(own, 0), tl.max(own, 0), end, begin
    for start in range(begin, end, 512):
        places = start + tl.arange(0, 512)
        found = load(segments, (row, places))
        matches = (found >= low) & (found <= high) & (places < end)
        first = tl.minimum(first, tl.min(tl.where(matches, places, end), 0))
        last = tl.maximum(last, tl.max(tl.where(matches, places + 1, begin), 0))
    return first, last


@triton.jit
def _keys_for(first, own, key_segments, row, window, CAUSAL: tl.constexpr):
    """Return the range of keys that the queries from `first` on may see."""
    begin, end = 0, key_segments.shape[1]
    if CAUSAL:
        begin, end = tl.maximum(first - window + 1, 0), tl.minimum(first + own.shape[0], end)
        begin, end = _narrowed(begin, end, key_segments, row, own)
    return begin, end


@triton.jit
def _masked(scores, distances, is_match, is_lonely, is_inside, window, CAUSAL: tl.constexpr):
    seen = is_match | is_lonely
    if CAUSAL:
        seen = is_match & (distances <= 0) & (distances > -window)
    return tl.where(seen & is_inside, scores, float("-inf"))


@triton.jit
def _dropped(x, q, k, row, head, queries, keys, dropout, DROPS: tl.constexpr):
    """Apply the part of the mask on all (batch, heads, queries, keys) weights that `x` covers."""
    if DROPS:
        index = ((row * q.shape[2] + head) * q.shape[1] + queries) * k.shape[1] + keys
        x = tl.where(is_dropped(index, dropout[0], dropout[1], dropout[2]), 0.0, x * dropout[3])
    return x


@_kernel
def attend(
    q, k, v, segments, key_segments, biases, buckets, out, statistics,
    window, scale, first_key, second_key, threshold, factor,
    CAUSAL: tl.constexpr, DROPS: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    dropout = (first_key, second_key, threshold, factor)
    first, head, row = tl.program_id(0) * OWN, tl.program_id(1), tl.program_id(2)
    queries, features = first + tl.arange(0, OWN), tl.arange(0, WIDTH)[None, :]
    key_head, own = head // (q.shape[2] // k.shape[2]), load(segments, (row, queries))
    begin, end = _keys_for(first, own, key_segments, row, window, CAUSAL)
    matches = tl.full([OWN], CAUSAL, tl.int32)
    if not CAUSAL:
        for start in range(begin, end, OTHER):
            some = start + tl.arange(0, OTHER)[None, :]
            is_equal = (own[:, None] == load(key_segments, (row, some))) & (some < end)
            matches += tl.sum(is_equal.to(tl.int32), 1)
    is_lonely = matches == 0

    tile = load(q, (row, queries[:, None], head, features))
    top, total = tl.full([OWN], LOWEST, tl.float32), tl.full([OWN], 0, tl.float32)
    found = tl.full([OWN, WIDTH], 0, tl.float32)
    for start in range(begin, end, OTHER):
        keys = start + tl.arange(0, OTHER)
        index, distances = (
            (row, keys[:, None], key_head, features),
            keys[None, :] - queries[:, None],
        )
        scores = product(tile, tl.trans(load(k, index))) * scale
        scores = biased(scores, biases, buckets, distances, head)
        is_match, is_inside = (
            own[:, None] == load(key_segments, (row, keys[None, :])),
            keys[None, :] < end,
        )
        scores = _masked(scores, distances, is_match, is_lonely[:, None], is_inside, window, CAUSAL)
        weights, decay, top, total = softmax_step(scores, top, total)
        weights = _dropped(
            weights, q, k, row, head, queries[:, None], keys[None, :], dropout, DROPS
        )
        found = product(weights, load(v, index), found * decay)
    total = tl.where(total == 0, 1.0, total)
    store(out, (row, queries[:, None], head, features), found / total[:, None])
    store(statistics, (0, row, head, queries), top + tl.log(total))
    store(statistics, (1, row, head, queries), is_lonely)


@_kernel
def of_queries(
    q, k, v, segments, key_segments, biases, buckets, out, statistics, grad, means, of_q, of_biases,
    window, scale, first_key, second_key, threshold, factor,
    CAUSAL: tl.constexpr, DROPS: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr, WIDTH: tl.constexpr, BUCKETS: tl.constexpr,
):  # fmt: skip
    """Also leave in `means` the mean, under the softmax, of the gradient of a query's weights."""
    dropout = (first_key, second_key, threshold, factor)
    first, head, row = tl.program_id(0) * OWN, tl.program_id(1), tl.program_id(2)
    queries, features = first + tl.arange(0, OWN), tl.arange(0, WIDTH)[None, :]
    key_head, own = head // (q.shape[2] // k.shape[2]), load(segments, (row, queries))
    place = (row, queries[:, None], head, features)
    tile, given = load(q, place), load(grad, place)
    mean = tl.sum(given.to(tl.float32) * load_wide(out, place), 1)
    store(means, (row, head, queries), mean)
    log_sum = load(statistics, (0, row, head, queries[:, None]))
    is_lonely = load(statistics, (1, row, head, queries[:, None])) != 0

    found, by_bucket = tl.full([OWN, WIDTH], 0, tl.float32), tl.full([BUCKETS], 0, tl.float32)
    begin, end = _keys_for(first, own, key_segments, row, window, CAUSAL)
    for start in range(begin, end, OTHER):
        keys = start + tl.arange(0, OTHER)
        index, distances = (
            (row, keys[:, None], key_head, features),
            keys[None, :] - queries[:, None],
        )
        key_tile = load(k, index)
        scores = product(tile, tl.trans(key_tile)) * scale
        scores = biased(scores, biases, buckets, distances, head)
        is_match = own[:, None] == load(key_segments, (row, keys[None, :]))
        is_inside = (keys[None, :] < end) & (queries[:, None] < q.shape[1])
        scores = _masked(scores, distances, is_match, is_lonely, is_inside, window, CAUSAL)
        of_weights = product(given, tl.trans(load(v, index)))
        of_weights = _dropped(
            of_weights, q, k, row, head, queries[:, None], keys[None, :], dropout, DROPS
        )
        of_scores = tl.exp(scores - log_sum) * (of_weights - mean[:, None])
        found = product(of_scores, key_tile, found)
        if biases is not None:
            by_bucket = _add_by_bucket(by_bucket, of_scores, buckets_at(buckets, distances))
    store(of_q, place, found * scale)
    if biases is not None:
        store(of_biases, (row, tl.program_id(0), tl.arange(0, BUCKETS), head), by_bucket)


@triton.jit
def _add_by_bucket(totals, terms, buckets):
    """Far from the diagonal a tile has one bucket, and the loop one round."""
    for bucket in range(tl.min(buckets), tl.max(buckets) + 1):
        term = tl.sum(tl.where(buckets == bucket, terms, 0.0))
        totals += tl.where(tl.arange(0, totals.shape[0]) == bucket, term, 0.0)
    return totals


@_kernel
def of_keys(
    q, k, v, segments, key_segments, biases, buckets, statistics, grad, means, of_k, of_v,
    window, scale, first_key, second_key, threshold, factor,
    CAUSAL: tl.constexpr, DROPS: tl.constexpr,
    OWN: tl.constexpr, OTHER: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Tiles here are (keys, queries)."""
    dropout = (first_key, second_key, threshold, factor)
    first, key_head, row = tl.program_id(0) * OWN, tl.program_id(1), tl.program_id(2)
    keys, features = first + tl.arange(0, OWN), tl.arange(0, WIDTH)[None, :]
    group, own = q.shape[2] // k.shape[2], load(key_segments, (row, keys))
    begin, end = 0, q.shape[1]
    if CAUSAL:
        begin, end = _narrowed(first, tl.minimum(first + OWN + window - 1, end), segments, row, own)
    place = (row, keys[:, None], key_head, features)
    key_tile, value_tile = load(k, place), load(v, place)
    for_k, for_v = tl.full([OWN, WIDTH], 0, tl.float32), tl.full([OWN, WIDTH], 0, tl.float32)
    for head in range(key_head * group, (key_head + 1) * group):
        for start in range(begin, end, OTHER):
            queries = start + tl.arange(0, OTHER)
            index, across = (row, queries[:, None], head, features), queries[None, :]
            tile, given, distances = load(q, index), load(grad, index), keys[:, None] - across
            scores = product(key_tile, tl.trans(tile)) * scale
            scores = biased(scores, biases, buckets, distances, head)
            is_match = own[:, None] == load(segments, (row, across))
            is_lonely = load(statistics, (1, row, head, across)) != 0
            is_inside = (across < end) & (keys[:, None] < k.shape[1])
            scores = _masked(scores, distances, is_match, is_lonely, is_inside, window, CAUSAL)
            weights = tl.exp(scores - load(statistics, (0, row, head, across)))
            kept = _dropped(weights, q, k, row, head, across, keys[:, None], dropout, DROPS)
            for_v = product(kept, given, for_v)
            of_scores = kept * product(value_tile, tl.trans(given))
            of_scores -= weights * load(means, (row, head, across))
            for_k = product(of_scores, tile, for_k)
    store(of_k, place, for_k * scale)
    store(of_v, place, for_v)
