"""RMSNorm, and LayerNorm, which is the same on centred rows."""

import triton
import triton.language as tl

from .access import load_wide, own_block, store


@triton.jit
def _means(x, count):
    return tl.sum(x, 1)[:, None] / count


@triton.jit
def _normalised(x, index, eps, CENTRED: tl.constexpr):
    """Return the rows, and the factors that gave them a size of 1."""
    rows, count = load_wide(x, index), x.shape[1]
    if CENTRED:
        rows = tl.where(index[1] < count, rows - _means(rows, count), 0.0)
    inverse = tl.rsqrt(_means(rows * rows, count) + eps)
    return rows * inverse, inverse


@triton.jit
def normalise(x, weight, bias, out, eps, offset, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)[None, :]
    index = (own_block(0, ROWS)[:, None], columns)
    rows, _ = _normalised(x, index, eps, bias is not None)
    rows *= load_wide(weight, (columns,)) + offset
    if bias is not None:
        rows += load_wide(bias, (columns,))
    store(out, index, rows)


@triton.jit
def gradients(
    grad,
    x,
    weight,
    of_x,
    sums,
    eps,
    offset,
    CENTRED: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """Each program takes every so many rows, and leaves its terms of the parameters' gradients."""
    program, columns = tl.program_id(0), tl.arange(0, WIDTH)
    factors = load_wide(weight, (columns[None, :],)) + offset
    of_weight, of_bias = (
        tl.full([ROWS, WIDTH], 0, tl.float32),
        tl.full([ROWS, WIDTH], 0, tl.float32),
    )
    for first in range(program * ROWS, x.shape[0], tl.num_programs(0) * ROWS):
        index = (first + tl.arange(0, ROWS)[:, None], columns[None, :])
        rows, inverse = _normalised(x, index, eps, CENTRED)
        given = load_wide(grad, index)
        scaled = given * factors
        found = scaled - rows * _means(scaled * rows, x.shape[1])
        if CENTRED:
            found -= _means(scaled, x.shape[1])
            of_bias += given
        of_weight += tl.where(index[0] < x.shape[0], given * rows, 0.0)
        store(of_x, index, found * inverse)
    store(sums, (0, program, columns), tl.sum(of_weight, 0))
    if CENTRED:
        store(sums, (1, program, columns), tl.sum(of_bias, 0))
