"""The head's passes over a chunk of logits. `first` is the class of its first column."""

import triton
import triton.language as tl

from .access import load, load_wide, own_block, store
from .scores import LOWEST


@triton.jit(do_not_specialize=["first"])
def add_statistics(logits, labels, totals, picked, first, SIZE: tl.constexpr):
    """Add the chunk to a row's log-sum-exp, and pick the label's logit if it lies here."""
    row = tl.program_id(0)
    tops, sums = tl.full([SIZE], LOWEST, tl.float32), tl.full([SIZE], 0, tl.float32)
    for start in range(0, logits.shape[1], SIZE):
        columns = start + tl.arange(0, SIZE)
        x = tl.where(columns < logits.shape[1], load_wide(logits, (row, columns)), float("-inf"))
        new_tops = tl.maximum(tops, x)
        tops, sums = new_tops, sums * tl.exp(tops - new_tops) + tl.exp(x - new_tops)
    before = load(totals, (row,))
    top = tl.maximum(tl.max(tops, 0), before)
    total = tl.sum(sums * tl.exp(tops - top), 0) + tl.exp(before - top)
    tl.debug_barrier()  # All warps read `before`, and one overwrites it.
    store(totals, (row,), top + tl.log(total))
    label = load(labels, (row,)) - first
    if (label >= 0) & (label < logits.shape[1]):
        store(picked, (row,), load(logits, (row, label)))


@triton.jit(do_not_specialize=["first"])
def gradient(logits, labels, totals, of_totals, of_picked, out, first, SIZE: tl.constexpr):
    row, columns = tl.program_id(0), own_block(1, SIZE)
    shares = tl.exp(load_wide(logits, (row, columns)) - load(totals, (row,)))
    own = tl.where(columns == load(labels, (row,)) - first, load(of_picked, (row,)), 0.0)
    store(out, (row, columns), shares * load(of_totals, (row,)) + own)
