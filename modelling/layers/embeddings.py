"""From token ids to the residual stream."""

from typing import Optional

import numpy as np
import popxl
from popxl import Tensor, ops

from ..config import ModelConfig
from ..parallel.embedding import VocabParallelEmbedding
from ..parallel.parameter import Parameter, xavier_normal
from .layer import Layer


def default_positions(config: ModelConfig, ids: Tensor) -> Tensor:
    """(batch, length) positions for ids that are one sequence, or one in each row."""
    length = ids.shape[-1]
    if length > config.max_positions:
        raise ValueError(f"{length} tokens exceed the model's {config.max_positions} positions.")
    return popxl.constant(np.tile(np.arange(length), (ids.nelms // length, 1)))


class GPTJEmbeddingsTP(Layer):
    """Token vectors, split by vocabulary, plus learned positions where the model has them."""

    scope = "embeddings"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.word = VocabParallelEmbedding(
            config.vocab_size, width, self.group.size, dtype=config.dtype
        )
        if not config.rotary_dim:
            self.declare("positions", Parameter((config.max_positions, width), init=xavier_normal))

    def build(
        self, ids: Tensor, positions: Optional[Tensor] = None, seed: Optional[Tensor] = None
    ) -> Tensor:
        """`ids` is (batch, length) or (length,). The result is (tokens, hidden)."""
        x = self.word(ids.flatten())
        if not self.config.rotary_dim:
            places = default_positions(self.config, ids) if positions is None else positions
            x = x + ops.gather(
                self.parameter("positions", x.dtype), places.flatten(), zero_OOR=True
            )
        rate = self.config.dropout.embedding
        return ops.dropout(x, seed, rate) if seed is not None and rate else x
