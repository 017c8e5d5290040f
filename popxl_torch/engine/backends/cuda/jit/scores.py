"""What all attention kernels do with a tile of scores."""

import triton
import triton.language as tl

from .access import load

#: Below every score, but finite, so that a row that has seen no key yet gives no NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def product(a, b, total=None):
    """Three TF32 products make one that is about as exact as float32's."""
    return tl.dot(a.to(b.dtype), b, total, input_precision="tf32x3")


@triton.jit
def buckets_at(buckets, distances):
    reach = buckets.shape[0] // 2
    return load(buckets, (tl.minimum(tl.maximum(distances, -reach), reach) + reach,))


@triton.jit
def biased(scores, table, buckets, distances, heads):
    if table is not None:
        scores += load(table, (buckets_at(buckets, distances), heads)).to(tl.float32)
    return scores


@triton.jit
def softmax_step(scores, top, total):
    """Return the tile's weights, the factor for earlier ones, and each row's new top and total."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    return weights, decay[:, None], new_top, total * decay + tl.sum(weights, 1)
