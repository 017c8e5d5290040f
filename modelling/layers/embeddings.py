"""From token ids to the residual stream."""

import functools
from typing import Optional, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

from ..config import ModelConfig
from ..parallel.embedding import VocabParallelEmbedding
from ..parallel.parameter import InitMethod, Parameter, xavier_normal
from .layer import Layer
from .norm import Norm


def default_positions(config: ModelConfig, ids: Tensor) -> Tensor:
    """(batch, length) positions for ids that are one sequence, or one in each row."""
    length = ids.shape[-1]
    if length > config.max_positions:
        raise ValueError(f"{length} tokens exceed the model's {config.max_positions} positions.")
    return popxl.constant(np.tile(np.arange(length), (ids.nelms // length, 1)))


def initial_vectors(config: ModelConfig) -> InitMethod:
    """How a table with a row for each token starts."""
    is_seq2seq = config.decoder_start_id is not None
    return functools.partial(_small_normal, config.padding_id) if is_seq2seq else xavier_normal


def _small_normal(padding_id: Optional[int], shape: Tuple[int, ...]) -> np.ndarray:
    table = np.random.normal(0, shape[0] ** -0.5, shape)
    if padding_id is not None:
        table[padding_id] = 0
    return table


def sinusoids(count: int, width: int) -> np.ndarray:
    """A position's sines, and then its cosines."""
    angles = np.arange(count)[:, None] / 10000 ** (np.arange(0, width, 2) / width)
    return np.concatenate([np.sin(angles), np.cos(angles[:, : width // 2])], axis=1)


class GPTJEmbeddingsTP(Layer):
    """Token vectors, split by vocabulary, plus their positions' unless attention turns by those."""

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
            init_method=initial_vectors(config),
            dtype=config.dtype,
        )
        if not config.rotary_dim and not config.sinusoidal_positions:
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
        x = self.word(ids.flatten())
        if config.scaled_embeddings:
            x = x * config.hidden_size**0.5
        if not config.rotary_dim:
            places = default_positions(config, ids) if positions is None else positions
            x = x + self._position_vectors(places.flatten(), x.dtype)
        y = self.norm(self.own_tokens(x)) if config.embedding_norm else self.own_tokens(x)
        return self.dropout(y, ids.nelms, seed, config.dropout.embedding)

    def _position_vectors(self, places: Tensor, dtype: popxl.dtype) -> Tensor:
        config = self.config
        if config.sinusoidal_positions:
            table = popxl.constant(sinusoids(config.max_positions, config.hidden_size), dtype)
            return ops.gather(table, places, zero_OOR=True)
        rows = places + config.position_offset if config.position_offset else places
        return ops.gather(self.parameter("positions", dtype), rows, zero_OOR=True)
