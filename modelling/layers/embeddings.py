"""Token and position embeddings."""

import functools
from typing import Optional, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

from ..config import ModelConfig
from ..families.family import EMBEDDING, ENCODER_EMBEDDING
from ..parallel.embedding import VocabParallelEmbedding
from ..parallel.parameter import InitMethod, Parameter, xavier_normal
from .layer import Layer
from .norm import Norm
from .token_rows import TokenRows


def default_positions(config: ModelConfig, ids: Tensor) -> Tensor:
    """Return (batch, length) positions that count from 0 in each row of ids."""
    length = ids.shape[-1]
    if length > config.max_positions:
        raise ValueError(f"{length} tokens exceed the model's {config.max_positions} positions.")
    return popxl.constant(np.tile(np.arange(length), (ids.nelms // length, 1)))


def vocabulary_init(config: ModelConfig) -> InitMethod:
    """Return the initialiser of an embedding table, or of a head."""
    is_seq2seq = config.decoder_start_id is not None
    return functools.partial(_small_normal, config.padding_id) if is_seq2seq else xavier_normal


def _small_normal(padding_id: Optional[int], shape: Tuple[int, ...]) -> np.ndarray:
    table = np.random.normal(0, shape[0] ** -0.5, shape)
    if padding_id is not None:
        table[padding_id] = 0
    return table


def sinusoids(count: int, width: int) -> np.ndarray:
    """Return sinusoidal position embeddings: in each row the sines, and then the cosines."""
    angles = np.arange(count)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], axis=1)


class GPTJEmbeddingsTP(Layer):
    """Token embeddings, split by vocabulary, plus position embeddings if the model has any."""

    scope = "embeddings"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.word = VocabParallelEmbedding(
            config.vocab_size,
            width,
            self.group.size,
            padding_idx=config.padding_id,
            pad_to_multiple=config.vocab_multiple,
            init_method=vocabulary_init(config),
            dtype=config.dtype,
        )
        self.adapter = TokenRows.for_table(
            config, EMBEDDING if config.causal else ENCODER_EMBEDDING
        )
        if config.embeds_positions and not config.sinusoidal_positions:
            rows = config.position_offset + config.max_positions
            self.declare("positions", Parameter((rows, width), init=xavier_normal))
        if config.embedding_norm:
            self.norm = Norm(config)

    def build(
        self, ids: Tensor, positions: Optional[Tensor] = None, seed: Optional[Tensor] = None
    ) -> Tensor:
        """`ids` is (batch, length) or (length,). The result is (tokens, hidden)."""
        config = self.config
        if positions is not None and ids.shape not in (positions.shape, (positions.nelms,)):
            raise ValueError(
                f"Ids of shape {ids.shape} need positions of that shape, not {positions.shape}."
            )
        # Each shard looks up its own part of the vocabulary, and an all-reduce adds the results.
        x = self.word(ids.flatten())
        if self.adapter is not None:
            x = self.adapter.override(ids.flatten(), x)
        if config.scaled_embeddings:
            x = x * config.hidden_size**0.5
        if config.embeds_positions:
            positions = default_positions(config, ids) if positions is None else positions
            x = x + self._embed_positions(positions.flatten(), x.dtype)
        x = self.local_tokens(x)
        if config.embedding_norm:
            x = self.norm(x)
        return self.dropout(x, ids.nelms, seed, config.dropout.embedding)

    def _embed_positions(self, positions: Tensor, dtype: popxl.dtype) -> Tensor:
        config = self.config
        if config.sinusoidal_positions:
            table = popxl.constant(sinusoids(config.max_positions, config.hidden_size), dtype)
            return ops.gather(table, positions, zero_OOR=True)
        rows = positions + config.position_offset if config.position_offset else positions
        return ops.gather(self.parameter("positions", dtype), rows, zero_OOR=True)
