"""A block of an encoder or of a decoder."""

from typing import Callable, Optional, Sequence

from popxl import Tensor

from ..config import ModelConfig
from .attention import Cache, Context, GPTJSelfAttentionTP
from .branches import Branch, merge, split_seed
from .cross_attention import CrossAttention, Source
from .feed_forward import GPTJFeedForwardTP
from .layer import Layer
from .norm import Norm
from .rows import check_paired, segments_of

#: From an open split region's input and a seed.
_BranchOf = Callable[[Tensor, Optional[Tensor]], Branch]


class GPTJDecoderBlockTP(Layer):
    """Attention and feed-forward: side by side with one all-reduce, or in turn with one each.

    In a model that has an encoder, cross-attention comes between them.
    """

    scope = "blocks.#"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.norm = Norm(config)
        self.attention = GPTJSelfAttentionTP(config)
        if config.encoder:
            self.cross_norm = Norm(config)
            self.cross_attention = CrossAttention(config)
        if not config.shared_norm:
            self.second_norm = Norm(config)
        self.feed_forward = GPTJFeedForwardTP(config)

    def build(
        self,
        x: Tensor,
        positions: Optional[Tensor] = None,
        segments: Optional[Tensor] = None,
        window: Optional[Tensor] = None,
        scale: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        cache: Cache = None,
        memory: Optional[Tensor] = None,
        source_positions: Optional[Tensor] = None,
        source_segments: Optional[Tensor] = None,
    ) -> Tensor:
        """`Context` and `Source` describe the arguments. Without a seed there is no dropout.

        A cache is self-attention's keys and values, and then cross-attention's.
        """
        self.check_stream(x)
        seeds = split_seed(seed, 3)
        context = Context(positions, segments, window, scale, cache and cache[:2])
        if self.config.parallel_block:
            return x + self._side_by_side(x, context, seeds[0])

        def attend(normed: Tensor, seed: Optional[Tensor]) -> Branch:
            return self.attention.branch(normed, context, seed)

        x = self._residual(x, self.norm, attend, positions, seeds[0])
        if self.config.encoder:
            check_paired(segments, source_segments)
            source = self._source(memory, source_segments, source_positions, cache and cache[2:])
            x = self._residual(x, self.cross_norm, self._to(source, context), positions, seeds[1])
        elif memory is not None:
            raise ValueError("This block has no cross-attention, so it takes no memory.")
        return self._residual(x, self.second_norm, self.feed_forward.branch, positions, seeds[2])

    def _side_by_side(self, x: Tensor, context: Context, seed: Optional[Tensor]) -> Tensor:
        attention_seed, feed_forward_seed, output_seed = split_seed(seed, 3)
        normed = self.enter(self.norm(x), context.positions)
        attended = self.attention.branch(normed, context, attention_seed)
        if not self.config.shared_norm:
            normed = self.enter(self.second_norm(x), context.positions)
        branches = [attended, self.feed_forward.branch(normed, feed_forward_seed)]
        return merge(self, branches, output_seed)

    def _residual(
        self,
        x: Tensor,
        norm: Norm,
        branch: _BranchOf,
        positions: Optional[Tensor],
        seed: Optional[Tensor],
    ) -> Tensor:
        inner_seed, output_seed = split_seed(seed, 2)
        entered = self.enter(norm(x) if self.config.norm_first else x, positions)
        y = x + merge(self, [branch(entered, inner_seed)], output_seed)
        return y if self.config.norm_first else norm(y)

    def _source(
        self,
        memory: Optional[Tensor],
        segments: Optional[Tensor],
        positions: Optional[Tensor],
        cache: Optional[Sequence[Tensor]],
    ) -> Source:
        if memory is not None:
            self.check_stream(memory)
            memory = self.enter(memory, positions if segments is None else segments)
            segments = segments_of(memory.shape[0], positions, segments, "source_")
        elif not cache:
            raise ValueError("A block with cross-attention needs `memory`, the encoder's output.")
        assert segments is not None  # With a cache they are its slots.
        return Source(memory, segments, positions, cache)

    def _to(self, source: Source, context: Context) -> _BranchOf:
        return lambda x, seed: self.cross_attention.branch(
            x, segments_of(x.shape[0], context.positions, context.segments), source, seed
        )


class EncoderBlockTP(GPTJDecoderBlockTP):
    """A block in which each token sees its whole segment. It takes the whole model's config."""

    scope = "encoder.blocks.#"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.of_encoder())
