"""Arrange a shard's heads around attention. `Heads` explains groups and their sharers."""

from typing import List, Sequence

import numpy as np
import popxl
import torch
from popxl import Tensor, ops

from ..config import ModelConfig
from ..parallel.group import Group, pad_or_trim
from ..parallel.parameter import Parameter


def separate_heads(
    config: ModelConfig, projected: Tensor, parts: str, tokens: Sequence[int]
) -> List[Tensor]:
    """Return each part of a projection's output, as (*tokens, heads, channels)."""
    heads, shards = config.attention_heads, config.execution.tensor_parallel
    sharers = Group(heads.sharers(shards))
    if sharers.size == 1:
        whole = projected.reshape((*tokens, -1, heads.size))
        return ops.split(whole, heads.per_shard(parts, shards), axis=len(tokens))
    widths = heads.column_split(parts, shards).widths(heads.width(parts))
    pieces, separate = ops.split(projected, widths, axis=1), []
    for part, piece, count in zip(parts, pieces, heads.per_shard(parts, shards)):
        piece = piece.reshape((*tokens, count, -1))
        if part != "q":  # Each sharer uses it with other queries, so its gradient is summed.
            piece = pad_or_trim(sharers.open(sharers.gather(piece)), heads.size, piece.rank - 1)
        separate.append(piece)
    return separate


def zero_padded_heads(config: ModelConfig, y: Tensor) -> Tensor:
    """Zero the heads that pad a real group, or the output projection's padding would learn."""
    heads, shards = config.attention_heads, config.execution.tensor_parallel
    if heads.query // heads.key_value % heads.sharers(shards) == 0:
        return y
    ones = torch.ones(heads.width("q"))
    features = Parameter(tuple(ones.shape), heads.row_split(shards))
    is_real = np.stack([features.shard(ones, index).numpy() for index in range(shards)])
    return y * popxl.constant(is_real, y.dtype)[Group(shards).shard_index()]
