"""How the branches of a block rejoin the residual stream."""

import functools
from typing import List, NamedTuple, Optional, Sequence

from popxl import Tensor, ops

from .layer import Layer


class Branch(NamedTuple):
    partial: Tensor  # this shard's term of the output
    bias: Optional[Tensor]  # unsplit, so it is added once, after the sum over shards


def split_seed(seed: Optional[Tensor], count: int) -> Sequence[Optional[Tensor]]:
    return [None] * count if seed is None else ops.split_random_seed(seed, count)


def merge(layer: Layer, branches: Sequence[Branch], seed: Optional[Tensor]) -> Tensor:
    """The sum of the branches, each after its own dropout, for the price of one all-reduce.

    A mask is the same on every shard, so it can be applied to the terms before they are summed.
    """
    rate = layer.config.dropout.residual
    if len(branches) == 1:
        ((partial, bias),) = branches
        total = layer.leave(partial) if bias is None else layer.leave(partial) + bias
        return layer.dropout(total, partial.shape[0], seed, rate)
    partials: List[Tensor] = []
    biases: List[Tensor] = []
    for (partial, bias), own_seed in zip(branches, split_seed(seed, len(branches))):
        if own_seed is not None and rate:
            mask = ops.dropout(ops.init(partial.shape, partial.dtype) + 1, own_seed, rate)
            partial, bias = partial * mask, None if bias is None else bias * layer.own_tokens(mask)
        partials.append(partial)
        biases += [] if bias is None else [bias]
    return functools.reduce(ops.add, biases, layer.leave(functools.reduce(ops.add, partials)))
