"""A table of vectors, optionally split by rows."""

import math
from typing import Optional

import numpy as np
import popxl
from popxl import ops
from popxl_addons._initialisers import truncated_normal
from popxl_addons.module import Module

_ROW_MULTIPLE = 16


class Embedding(Module):
    """Each group of the grouping holds one shard of the rows.

    With several shards, the caller subtracts `offsets` from the indices and sums the results.
    """

    def __init__(
        self,
        dtype: popxl.dtype,
        vocab_size: int,
        hidden_size: int,
        axis: int = 0,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
    ) -> None:
        super().__init__()
        self.dtype = dtype
        self.vocab_size = vocab_size
        self.hidden_size = hidden_size
        self.axis = axis
        self.replica_grouping = replica_grouping
        self.n_shards = 1 if replica_grouping is None else replica_grouping.num_groups
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards)
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """The rows of one shard, padded to a multiple of 16."""
        return math.ceil(vocab_size / (n_shards * _ROW_MULTIPLE)) * _ROW_MULTIPLE

    @staticmethod
    def get_offsets(vocab_size: int, n_shards: int) -> np.ndarray:
        """The first row of each shard."""
        return np.arange(n_shards) * Embedding.get_vocab_shard_size(vocab_size, n_shards)

    def build(self, indices: popxl.Tensor) -> popxl.Tensor:
        weight = self.add_variable_input(
            "weight",
            truncated_normal((self.vocab_shard_size, self.hidden_size)),
            self.dtype,
            replica_grouping=self.replica_grouping,
        )
        return ops.gather(weight, indices, self.axis, zero_OOR=self.n_shards > 1)
