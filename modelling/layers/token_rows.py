"""The rows of some tokens, which LoRA trains in place of those in a frozen table.

They form a second, small vocabulary, split like the first. So the large table needs no gradient.
"""

from typing import Optional, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

from ..config import ModelConfig
from ..parallel.embedding import VocabParallelEmbedding

_MASKED = -30000.0  # No probability is left, and the sum with a logit still fits in float16.


class TokenRows(VocabParallelEmbedding):
    """A token's *place* is the number of its row here."""

    def __init__(self, config: ModelConfig, tokens: Sequence[int]) -> None:
        self.tokens, self.count = np.array(tokens), len(tokens)
        padding = tokens.index(config.padding_id) if config.padding_id in tokens else None
        shards = config.execution.tensor_parallel
        super().__init__(
            self.count, config.hidden_size, shards, padding_idx=padding, dtype=config.dtype
        )

    @classmethod
    def for_table(cls, config: ModelConfig, table: str) -> Optional["TokenRows"]:
        """Return the rows that a table needs: none, if all of it is trained."""
        tokens = config.lora.tokens if config.lora else ()
        return cls(config, tokens) if tokens and not config.trains(table) else None

    def find(self, ids: Tensor) -> Tuple[Tensor, Tensor]:
        """Return whether each id has a row here, and its place, or `count` if it has none."""
        first = int(self.tokens[0])
        offsets = np.zeros(self.tokens[-1] + 1 - first, np.int32)
        offsets[self.tokens - first] = np.arange(self.count) - self.count
        ids = ops.cast(ids, popxl.int32) - first
        places = ops.gather(popxl.constant(offsets), ids, zero_OOR=True) + self.count
        return ops.greater(popxl.constant(self.count), places), places

    def override(self, ids: Tensor, vectors: Tensor) -> Tensor:
        """Replace these tokens' vectors, among those that the frozen table gave for `ids`."""
        is_own, places = self.find(ids)
        return ops.where(is_own.reshape((-1, 1)), self(places), vectors)

    def split_bias(
        self, bias: Optional[Tensor], first_class: Tensor, width: int, dtype: popxl.dtype
    ) -> Tuple[Tensor, Optional[Tensor]]:
        """Return a bias that hides these tokens in the frozen head's shard, and their own bias."""
        is_own, _ = self.find(popxl.constant(np.arange(width)) + first_class)
        others = popxl.constant(np.zeros(width), dtype) if bias is None else bias
        hiding = ops.where(is_own, popxl.constant(_MASKED, dtype), others)
        if bias is None:
            return hiding, None
        local = ops.gather(bias, popxl.constant(self.tokens) - first_class, zero_OOR=True)
        return hiding, self.group.share_of(self.group.close(local)).detach()

    def ids(self, places: Tensor) -> Tensor:
        return ops.gather(popxl.constant(self.tokens), places, zero_OOR=True)
