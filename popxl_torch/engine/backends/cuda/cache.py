"""The paged cache. All operands stay on the device, so that no launch depends on a length.

The host cannot then check a page table. A place outside the cache is not written, and reads as 0.
"""

from typing import Dict, List, Tuple

import torch
from torch import Tensor

from ...ops.cache import PAGED_ATTENTION, WRITE_PAGES
from ..comparing import Sample
from ..protocol import Kernel, Operand
from .launch import are_floats, blocks, launch, padded
from .trial import Candidate, Case

WIDEST_HEAD = 256  # features
_ROWS = 16  # of a tile: tokens, times the query heads that share a key head
_ENOUGH_PROGRAMS = 512  # a few for each multiprocessor of a large GPU
_MOST_SPLITS, _SHORTEST_SPLIT = 32, 128


def candidates() -> List[Candidate]:
    def fits(first: Operand, *others: Operand) -> bool:
        is_empty = not all(all(operand.shape) for operand in others)
        return are_floats(first) and first.shape[-1] <= WIDEST_HEAD and not is_empty

    return [
        Candidate(Kernel("triton", WRITE_PAGES, _write, fits, capturable=True), _write_case),
        Candidate(Kernel("triton", PAGED_ATTENTION, _attend, fits, capturable=True), _read_case),
    ]


def pipelining(q: Tensor) -> Dict[str, int]:
    """Return the options of a kernel that loads the next keys while it works on the last.

    Unless it is given all registers, the assembler spills some to fit in more programs.
    """
    return {"num_stages": 2 if q.shape[-1] * q.element_size() <= 512 else 1, "maxnreg": 255}


def _write(keys: Tensor, values: Tensor, k: Tensor, *others: Tensor) -> Tuple[Tensor, Tensor]:
    tokens, heads, features = k.shape
    sizes = {"HEADS": 4, "WIDTH": padded(features)}
    launch("cache.write", (tokens, blocks(heads, 4)), keys, values, k, *others, **sizes)
    return keys, values


def _attend(q: Tensor, keys: Tensor, values: Tensor, table: Tensor, *others: Tensor) -> Tensor:
    """Attend to each part of a context in a program of its own, and then merge the parts."""
    (tokens, heads, features), (_, page, key_heads, _) = q.shape, keys.shape
    group, width = heads // key_heads, padded(features, 16)
    tiles = tokens * group // _ROWS + len(table)
    splits = min(
        blocks(_ENOUGH_PROGRAMS, tiles * key_heads),
        blocks(table.shape[1] * page, _SHORTEST_SPLIT),
        _MOST_SPLITS,
    )
    parts = q.new_empty((tokens, heads, splits, features), dtype=torch.float32)
    log_sums = parts.new_full(parts.shape[:3], float("-inf"))  # as padding's stay
    starts, lengths, window, scale, *bias = others
    launch(
        "cache.attend",
        (tiles, key_heads, splits),
        *(q, keys, values, table, starts, lengths, window, scale, *(bias or (None, None))),
        *(parts, log_sums),
        GROUP=group,
        PAGE=page,
        ROWS=_ROWS,
        KEYS=min(64, max(16, 16384 // (width * q.element_size()))),
        WIDTH=width,
        **pipelining(q),
    )
    out = q.new_empty(q.shape)
    launch("cache.merge", (tokens, heads), parts, log_sums, out, SPLITS=padded(splits), WIDTH=width)
    return out


def _cache_and_sequences(sample: Sample, keys: Operand) -> Tuple[List[Tensor], List[Tensor]]:
    """Return a cache, and 7 tokens: a long sequence's, a prompt, and two kinds of padding."""
    page, length = keys.shape[1], _SHORTEST_SPLIT + 9
    table = sample.order(3 * blocks(length, page)).view(3, -1)
    cache = [sample.normal(keys.dtype, table.numel(), *keys.shape[1:]) for _ in range(2)]
    return cache, [table, *(torch.tensor(row).int() for row in ([0, 1, 2, 6], [length, 0, 4]))]


def _two_heads(keys: Operand) -> Operand:
    return keys._replace(shape=(*keys.shape[:2], 2, keys.shape[3]))


def _write_case(sample: Sample, keys: Operand, *others: Operand) -> Case:
    cache, sequences = _cache_and_sequences(sample, _two_heads(keys))
    new = [sample.normal(keys.dtype, 7, *t.shape[2:]) for t in cache]
    return Case([*cache, *new, *sequences], {})


def _read_case(sample: Sample, q: Operand, keys: Operand, *others: Operand) -> Case:
    cache, sequences = _cache_and_sequences(sample, _two_heads(keys))
    heads, features = 2 * q.shape[1] // keys.shape[2], q.shape[2]
    scalars = torch.tensor(_SHORTEST_SPLIT, dtype=torch.int32), torch.tensor(features**-0.5)
    bias = [sample.normal(q.dtype, 5, heads), sample.integers(0, 5, 9)] if others[6:] else []
    return Case(
        [sample.normal(q.dtype, 7, heads, features), *cache, *sequences, *scalars, *bias], {}
    )
