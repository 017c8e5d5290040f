"""Dropout, rotation and gated activations."""

import triton
import triton.language as tl

from .access import load_wide, own_block, store


@triton.jit
def is_dropped(index, first_key, second_key, threshold):
    """The hash of `ops.random.Mask`, in 32-bit arithmetic that wraps."""
    x = index.to(tl.int32) + first_key
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x05EBCA6B + second_key
    x = (x ^ ((x >> 13) & 0x7FFFF)) * 0x42B2AE35
    return (x ^ ((x >> 16) & 0xFFFF)) * 0x27D4EB2F < threshold


# Or Triton would compile again for a key that happens to be a multiple of 16.
@triton.jit(do_not_specialize=["first_key", "second_key", "threshold"])
def dropout(x, out, first_key, second_key, threshold, factor, SIZE: tl.constexpr):
    index = own_block(0, SIZE)
    dropped = is_dropped(index, first_key, second_key, threshold)
    store(out, (index,), tl.where(dropped, 0.0, load_wide(x, (index,)) * factor))


@triton.jit
def rotate(x, sines, cosines, out, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    row, place = tl.program_id(0) // x.shape[1], tl.program_id(0) % x.shape[1]
    index = (row, place, own_block(1, HEADS)[:, None], tl.arange(0, WIDTH)[None, :])
    a, b = tl.split(tl.reshape(load_wide(x, index), [HEADS, WIDTH // 2, 2]))
    pairs = tl.arange(0, WIDTH // 2)[None, :]
    sin, cos = load_wide(sines, (row, place, pairs)), load_wide(cosines, (row, place, pairs))
    turns = pairs < sines.shape[2]
    turned = tl.join(tl.where(turns, a * cos - b * sin, a), tl.where(turns, a * sin + b * cos, b))
    store(out, index, tl.reshape(turned, [HEADS, WIDTH]))


@triton.jit
def _share(x, ACTIVATION: tl.constexpr):
    """Every activation here is `x` times a share that rises to 1. Return that, and its slope."""
    if ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = 0.3989422804014327 * tl.exp(-0.5 * x * x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u.
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
        slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x)
    else:
        share = tl.sigmoid(x)
        slope = share * (1 - share)
    return share, slope


@triton.jit
def gate(gates, values, out, activated, ACTIVATION: tl.constexpr, SIZE: tl.constexpr):
    index = (tl.program_id(0), own_block(1, SIZE))
    x = load_wide(gates, index)
    share, _ = _share(x, ACTIVATION)
    store(activated, index, x * share)
    store(out, index, x * share * load_wide(values, index))


@triton.jit
def gate_gradients(
    grad,
    gates,
    values,
    activated,
    of_gates,
    of_values,
    ACTIVATION: tl.constexpr,
    SIZE: tl.constexpr,
):
    index = (tl.program_id(0), own_block(1, SIZE))
    x, given = load_wide(gates, index), load_wide(grad, index)
    share, slope = _share(x, ACTIVATION)
    store(of_gates, index, given * load_wide(values, index) * (share + x * slope))
    store(of_values, index, given * load_wide(activated, index))
