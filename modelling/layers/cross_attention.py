"""The branch in which a decoder's tokens attend to an encoder's output, the memory."""

from typing import NamedTuple, Optional, Sequence

import popxl
from popxl import Tensor, ops

from .. import kernels
from ..config import ModelConfig
from ..parallel.linear import ColumnParallelLinear, RowParallelLinear
from .attention import attention_dropout
from .branches import Branch, split_seed
from .layer import Layer
from .linears import configured, project


class Source(NamedTuple):
    #: (tokens, hidden), inside the split region. None if a cache holds its keys and values.
    memory: Optional[Tensor]
    #: (batch, length). A token sees the source that has its segment. With a cache, that is a slot.
    segments: Tensor
    #: With a cache: the memory's positions, or without a memory only the last. Padding is -1.
    positions: Optional[Tensor] = None
    cache: Optional[Sequence[Tensor]] = None


class CrossAttention(Layer):
    scope = "blocks.#.cross_attention"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width, shards, head = config.hidden_size, self.group.size, config.head_size
        query = ColumnParallelLinear(width, width, shards, unit=head)
        key_value = ColumnParallelLinear(width, 2 * width, shards, unit=head, sections=2)
        output = RowParallelLinear(width, width, shards, bias=False, unit=head)
        self.query = configured(config, "cross_attention.query", query)
        self.key_value = configured(config, "cross_attention.key_value", key_value)
        self.output = configured(config, "cross_attention.output", output)
        self.declare_on_stream("bias")

    def branch(self, x: Tensor, segments: Tensor, source: Source, seed: Optional[Tensor]) -> Branch:
        """The part that lies inside a split region."""
        config, execution = self.config, self.config.execution
        if segments.shape[0] != source.segments.shape[0]:
            raise ValueError(
                f"The tokens make {segments.shape[0]} rows, but the source makes "
                f"{source.segments.shape[0]}. Give positions and source_positions equally many."
            )
        query_seed, memory_seed, score_seed, output_seed = split_seed(seed, 4)
        query = project(self.query, x, query_seed).reshape((*segments.shape, -1, config.head_size))
        scale = popxl.constant(config.head_size**-0.5)
        if source.cache:
            y = self._from_cache(query, source, scale)
        else:
            y = kernels.attention(
                [query, *self._keys_and_values(source, memory_seed)],
                segments,
                popxl.constant(config.max_positions),
                scale,
                attention_dropout(self, score_seed),
                execution.fused,
                execution.attention_serialisation,
                key_segments=source.segments,
            )
        partial = project(self.output, y.reshape((x.shape[0], -1)), output_seed)
        return Branch(partial, self.parameter("bias", x.dtype))

    def _keys_and_values(self, source: Source, seed: Optional[Tensor]) -> Sequence[Tensor]:
        assert source.memory is not None
        both = project(self.key_value, source.memory, seed)
        return ops.split(both.reshape((*source.segments.shape, -1, self.config.head_size)), 2, 2)

    def _from_cache(self, query: Tensor, source: Source, scale: Tensor) -> Tensor:
        """A token sees a whole source just as that source's last token would."""
        cache, positions, slots = source.cache, source.positions, source.segments[:, 0]
        assert cache and positions is not None
        fused, window = self.config.execution.fused, popxl.constant(self.config.max_positions)
        if source.memory is not None:
            new = self._keys_and_values(source, None)
            cache = kernels.write_cache(cache, new, slots, positions, fused)
        last = ops.max(positions, axis=1, keepdims=True)
        return kernels.read_cache(query, cache, slots, last, window, scale, fused)
