"""Kernels that write and read the paged key-value cache."""

from functools import partial
from typing import List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ...ops.cache import PAGED_ATTENTION, WRITE_PAGES, attend_span, spans
from ..protocol import Kernel, Operand
from .library import TYPES, Argument, Library

_FEW_TOKENS = 4  # With more in one sequence, PyTorch's blocked attention is faster.


def kernels(library: Library) -> List[Kernel]:
    def fits(q: Operand, *others: Operand) -> bool:
        return q.dtype in TYPES and q.shape[-1] <= library.sizes.most_features

    def may_be_decoding(q: Operand, *others: Operand) -> bool:
        return fits(q) and q.shape[0] <= others[2].shape[0]

    read = partial(_read, library)
    return [
        Kernel("by_token", WRITE_PAGES, partial(_write, library), fits, capturable=True),
        Kernel("by_token", PAGED_ATTENTION, read, may_be_decoding, capturable=True),
        Kernel("ragged", PAGED_ATTENTION, partial(_read_ragged, library), fits),
    ]


def _write(
    library: Library, keys: Tensor, values: Tensor, k: Tensor, v: Tensor, *sequences: Tensor
) -> Tuple[Tensor, Tensor]:
    k, v = library.contiguous_tokens(k), library.contiguous_tokens(v)
    cache = [library.contiguous(t) for t in (keys, values, *sequences)]
    _call(library, "write_tokens", cache, len(k), k, v, k.stride(0), v.stride(0))
    for written, original in zip(cache, (keys, values)):
        if written is not original:
            library.copy(written, original)
    return keys, values


def _read(library: Library, q: Tensor, *others: Tensor, most_tokens: int = 2**31) -> Tensor:
    """A sequence with more than `most_tokens` gives zeros."""
    q, out = library.contiguous_tokens(q), q.new_empty(q.shape)
    cache, (window, scale) = [library.contiguous(t) for t in others[:5]], others[5:7]
    bias = [library.contiguous(t) for t in others[7:]]
    extent = (len(bias[0]), len(bias[1]) // 2) if bias else (0, 0)
    tensors: List[Argument] = [q, out, window, scale, *(bias or (None, None))]
    sizes = q.stride(0), q.shape[1], *extent, most_tokens
    _call(library, "read_tokens", cache, len(q), *tensors, *sizes, *_stretches(q))
    return out


def _stretches(q: Tensor) -> Tuple[int, Optional[Tensor]]:
    """Return into how many each token's keys are divided, and room for their results.

    With fewer heads than threads, each thread gets one or two, so that none is left out. The number
    of tokens plays no part, or a sequence's rounding would depend on its neighbours in the batch.
    """
    (tokens, heads, features), threads = q.shape, torch.get_num_threads()
    if not 0 < heads < threads:
        return 1, None
    count = 2 * threads // heads
    return count, q.new_empty((tokens, heads, count, features + 2), dtype=torch.float32)


def _read_ragged(library: Library, q: Tensor, *others: Tensor) -> Tensor:
    """Take the sequences that are decoding in C, and each piece of a prompt in PyTorch."""
    out, (keys, values) = _read(library, q, *others, most_tokens=_FEW_TOKENS), others[:2]
    for span in spans(keys, len(q), *others[2:5]):
        if len(span.positions) > _FEW_TOKENS:
            out[span.tokens] = attend_span(q[span.tokens], keys, values, span, *others[5:])
    return out


def _call(
    library: Library, name: str, cache: Sequence[Tensor], tokens: int, *others: Argument
) -> None:
    """`cache` is the keys, the values, and the three tensors that describe the sequences."""
    keys, _, table, *_ = cache
    if library.call(name, *cache, tokens, *table.shape, *keys.shape, TYPES[keys.dtype], *others):
        spans(keys, tokens, *cache[2:])  # It raises, and names what is outside the cache.
        raise IndexError("A bucket is outside the table of biases.")
