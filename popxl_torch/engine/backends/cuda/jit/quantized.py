"""Read quantised weights as they are stored: (outputs, groups, words)."""

import triton
import triton.language as tl

from .access import load, load_wide, own_block, store
from .scores import product


@triton.jit
def _codes(codes, outputs, groups):
    """Return 64 codes along the last of three axes. The two indices fill the other two."""
    if codes.pointer.dtype.element_ty == tl.int16:
        words = load(codes, (outputs, groups, tl.arange(0, 16)[None, None, :]))
        fours = tl.join(tl.join(words >> 12, words >> 4), tl.join(words >> 8, words)) & 15
        found = tl.reshape(fours, [words.shape[0], words.shape[1], 64])
    else:
        found = load(codes, (outputs, groups, tl.arange(0, 64)[None, None, :]))
    return found.to(tl.float32)


@triton.jit
def decode(codes, scales, offsets, out, OUTPUTS: tl.constexpr, GROUPS: tl.constexpr):
    outputs, groups = own_block(0, OUTPUTS)[:, None, None], own_block(1, GROUPS)[None, :, None]
    index = (outputs, groups, 0)
    weights = _codes(codes, outputs, groups) * load_wide(scales, index) + load_wide(offsets, index)
    store(out, (outputs, groups, tl.arange(0, 64)[None, None, :]), weights)


@triton.jit
def multiply(
    x,
    codes,
    scales,
    offsets,
    bias,
    out,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUPS: tl.constexpr,
):
    """Multiply by the codes themselves, which every float type holds exactly, and scale the sums.

    `x` is (rows, groups, 64). Several groups go at once, as a batch, to give each warp its own.
    """
    tiles = tl.cdiv(x.shape[0], ROWS)  # Those that read the same weights are neighbours.
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    outputs = tl.program_id(0) // tiles * OUTPUTS + tl.arange(0, OUTPUTS)
    total = tl.full([GROUPS, OUTPUTS, ROWS], 0, tl.float32)
    ones = tl.full([GROUPS, OUTPUTS, 64], 1, tl.float32)
    for first in range(0, x.shape[1], GROUPS):
        groups = first + tl.arange(0, GROUPS)[:, None, None]
        inputs = load(x, (rows[None, None, :], groups, tl.arange(0, 64)[None, :, None]))
        index = (outputs[None, :, None], groups, 0)
        total += product(_codes(codes, index[0], groups), inputs) * load_wide(scales, index)
        total += product(ones, inputs) * load_wide(offsets, index)
    found = tl.sum(total, 0)
    if bias is not None:
        found += load_wide(bias, (outputs[:, None],))
    store(out, (rows[None, :], outputs[:, None]), found)
