"""The transformer block of every family: attention, cross-attention and feed-forward.

Each of the three is a *branch* off the residual stream, and all are split in the same way:

    step                            result         communication
    input and norm                  identical
    open_region                     identical      backwards, an all-reduce of the gradient
    projection, split by columns    sharded
    attention or activation         sharded
    projection, split by rows       partial sum
    close_region                    identical      forwards, an all-reduce
    bias, dropout and residual      identical

`open_region` is the addons' `replicated_all_reduce_identical_inputs`, and `close_region` their
`replicated_all_reduce_identical_grad_inputs`.

*Identical* tensors are equal on all shards. Of a *sharded* one, each shard holds its own heads or
hidden units. With sequence parallelism, each shard holds only its share of the tokens outside a
region, so opening also gathers them, and closing keeps one share.

Dropout masks depend on the order in which seeds are split. Changing it changes a run's losses.
"""

import functools
import warnings
from typing import TYPE_CHECKING, Callable, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, TensorByRef, ops
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_tables

from . import kernels
from .config import ACTIVATIONS, ModelConfig
from .layers.layer import (
    Layer,
    check_both_segments,
    check_segments_have_positions,
    dropout_mask,
    resolve_segments,
    split_seed,
)
from .layers.norm import Norm
from .layers.projection import Projection, split_unit
from .parallel.arguments import check_sizes
from .parallel.parameter import COLUMNS, ROWS, Split

if TYPE_CHECKING:
    Cache = Optional[Sequence[Tensor]]
else:  # PopXL compares annotations by identity, which `List[TensorByRef]` does not keep.
    Cache = TensorByRef


class Context(NamedTuple):
    """Self-attention's inputs besides the hidden states. None selects the default."""

    #: (batch, length). By default the tokens are one sequence.
    positions: Optional[Tensor]
    #: (batch, length). A token attends only to its own segment. With a cache, this is its slot.
    segments: Optional[Tensor]
    #: Scalars, so that one graph serves blocks that differ in them. By default, the first block's.
    window: Optional[Tensor]
    scale: Optional[Tensor]
    #: Keys and values, each of `Heads.cache_shape`, written in place.
    cache: Optional[Sequence[Tensor]]


class Source(NamedTuple):
    """Cross-attention's inputs from the encoder."""

    #: The encoder's output, inside an open region. None if the cache holds its keys and values.
    memory: Optional[Tensor]
    #: (batch, length). A token attends to the source with its segment. With a cache, a slot.
    segments: Tensor
    #: With a cache: the memory's positions, or without a memory only the last. Padding is -1.
    positions: Optional[Tensor]
    cache: Optional[Sequence[Tensor]]


class Branch(NamedTuple):
    """A branch's output before its region is closed."""

    partial: Tensor  # this shard's term of the sum
    bias: Optional[Tensor]  # identical, so it is added once, after the all-reduce

    def add_bias(self, total: Tensor) -> Tensor:
        return total if self.bias is None else total + self.bias


def _close_branch(layer: Layer, branch: Branch, seed: Optional[Tensor]) -> Tensor:
    """Close the region with an all-reduce, then apply the bias and the residual dropout."""
    y = branch.add_bias(layer.close_region(branch.partial))
    return layer.dropout(y, branch.partial.shape[0], seed, layer.config.dropout.residual)


class GPTJFeedForwardTP(Layer):
    """The feed-forward branch, split by hidden units."""

    scope = "blocks.#.feed_forward"
    resizable = True

    def __init__(self, config: ModelConfig, ff_size: Optional[int] = None) -> None:
        super().__init__(config)
        width, units = config.hidden_size, config.ff_size if ff_size is None else ff_size
        check_sizes(ff_size=units)
        shards, unit = self.group.size, split_unit(config, units)
        columns, rows = Split(COLUMNS, shards, unit), Split(ROWS, shards, unit)
        self.intermediate = Projection(
            config, "feed_forward.intermediate", width, units, columns, bias=True
        )
        self.output = Projection(config, "feed_forward.output", units, width, rows)
        self.declare_unsplit("bias")

    def build(self, x: Tensor, seed: Optional[Tensor] = None) -> Tensor:
        branch_seed, output_seed = split_seed(seed, 2)
        return _close_branch(self, self.branch(self.open_region(x), branch_seed), output_seed)

    def branch(self, x: Tensor, seed: Optional[Tensor]) -> Branch:
        """Compute this shard's partial sum, inside an open region."""
        input_seed, hidden_seed, output_seed = split_seed(seed, 3)
        # Sharded: this shard's hidden units.
        hidden = self.intermediate.local(x, input_seed)
        hidden = ACTIVATIONS[self.config.activation](hidden)
        if dropout := self.sharded_dropout(hidden_seed, self.config.dropout.activation):
            hidden = ops.dropout(hidden, *dropout)
        return Branch(self.output.local(hidden, output_seed), self.parameter("bias", x.dtype))


class GPTJSelfAttentionTP(Layer):
    """The self-attention branch, split by heads."""

    scope = "blocks.#.attention"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width, heads, shards = config.hidden_size, config.attention_heads, self.group.size
        columns, rows = heads.column_split("qkv", shards), heads.row_split(shards)
        self.qkv = _QueryKeyValue(
            config, "attention.qkv", width, heads.width("qkv"), columns, bias=config.qkv_bias
        )
        self.output = Projection(config, "attention.output", heads.width("q"), width, rows)
        if config.attention_output_bias:
            self.declare_unsplit("bias")

    @staticmethod
    def cache_shape(config: ModelConfig, slots: int) -> Tuple[int, ...]:
        shards = config.execution.tensor_parallel
        return config.attention_heads.cache_shape(slots, config.max_positions, shards)

    def build(
        self,
        x: Tensor,
        positions: Optional[Tensor] = None,
        segments: Optional[Tensor] = None,
        window: Optional[Tensor] = None,
        scale: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        cache: Cache = None,
    ) -> Tensor:
        self.check_hidden_states(x)
        branch_seed, output_seed = split_seed(seed, 2)
        context = Context(positions, segments, window, scale, cache)
        branch = self.branch(self.open_region(x, positions), branch_seed, context)
        return _close_branch(self, branch, output_seed)

    def branch(self, x: Tensor, seed: Optional[Tensor], context: Context) -> Branch:
        """Compute this shard's partial sum, inside an open region."""
        config, heads, fused = self.config, self.config.attention_heads, self.config.execution.fused
        positions, segments, window, scale = self._fill_defaults(context, tokens=x.shape[0])
        input_seed, score_seed, output_seed = split_seed(seed, 3)
        # Sharded: this shard's heads, as (batch, length, heads, channels).
        qkv = self.qkv.local(x, input_seed).reshape((*positions.shape, -1, heads.size))
        query, key, value = ops.split(qkv, heads.per_shard("qkv", self.group.size), axis=2)
        if heads.rotary_dim:
            query, key = self._rotate(query, key, positions)
        if context.cache:
            slots = segments[:, 0]
            cache = kernels.write_cache(context.cache, [key, value], slots, positions, fused)
            y = kernels.read_cache(query, cache, slots, positions, window, scale, fused)
        else:
            y = kernels.attention(
                [query, key, value],
                segments,
                window,
                scale,
                self.sharded_dropout(score_seed, config.dropout.attention),
                fused,
                config.execution.attention_serialisation,
                key_segments=None if config.causal else segments,
            )
        partial = self.output.local(y.reshape((x.shape[0], -1)), output_seed)
        bias = self.parameter("bias", x.dtype) if config.attention_output_bias else None
        return Branch(partial, bias)

    def _rotate(self, query: Tensor, key: Tensor, positions: Tensor) -> Sequence[Tensor]:
        """Apply rotary position embeddings."""
        config = self.config
        # In float32 and then cast: the addons' own constants may have float16 angles.
        exact = trig_tables(config.max_positions, config.rotary_dim, config.rotary_base)
        tables = [popxl.constant(table, query.dtype) for table in exact]
        sin, cos = (ops.gather(table, positions, zero_OOR=True) for table in tables)
        return [rotary_pos_embed(t, sin, cos, config.rotary_dim) for t in (query, key)]

    def _fill_defaults(self, context: Context, tokens: int) -> Tuple[Tensor, ...]:
        """Return the checked positions, segments, window and scale."""
        config = self.config
        positions, segments, window, scale, cache = context
        check_segments_have_positions(positions, segments)
        segments = resolve_segments(tokens, positions, segments)
        if positions is None:
            if tokens > config.max_positions:
                raise ValueError(
                    f"One sequence of {tokens} tokens exceeds the model's "
                    f"{config.max_positions} positions. For several, pass positions."
                )
            positions = popxl.constant(np.arange(tokens)[None])
        longest = config.max_positions if cache else positions.shape[1]
        windows_differ = len({min(size, longest) for size in config.windows}) > 1
        scales_differ = config.scores_shrink_with_depth
        if (window is None and windows_differ) or (scale is None and scales_differ):
            warnings.warn(
                "This model's blocks differ in their window or scale, and the first block's are "
                "assumed. Pass `window` and `scale`, as GPTJModelTP does.",
                stacklevel=2,
            )
        window = popxl.constant(config.window(block=0)) if window is None else window
        scale = popxl.constant(config.score_scale(block=0)) if scale is None else scale
        return positions, segments, window, scale


class _QueryKeyValue(Projection):
    def _bias(self, dtype: popxl.dtype) -> Tensor:
        """Zero the key bias on non-rotary channels.

        It has no effect on the softmax, and Pythia's is large enough to ruin half precision.
        """
        bias, heads = super()._bias(dtype), self.config.attention_heads
        queries, keys, _ = heads.per_shard("qkv", self.group.size)
        kept = np.ones(bias.shape).reshape(-1, heads.size)
        kept[queries : queries + keys, heads.rotary_dim :] = 0
        return bias * popxl.constant(kept.ravel(), dtype)


class CrossAttention(Layer):
    """The branch in which a decoder's tokens attend to the encoder's output, split by heads."""

    scope = "blocks.#.cross_attention"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width, heads, shards = config.hidden_size, config.attention_heads, self.group.size

        def by_columns(name: str, parts: str) -> Projection:
            columns = heads.column_split(parts, shards)
            return Projection(config, name, width, heads.width(parts), columns, bias=True)

        self.query = by_columns("cross_attention.query", "q")
        self.key_value = by_columns("cross_attention.key_value", "kv")
        rows = heads.row_split(shards)
        self.output = Projection(config, "cross_attention.output", heads.width("q"), width, rows)
        self.declare_unsplit("bias")

    def branch(self, x: Tensor, seed: Optional[Tensor], context: Context, source: Source) -> Branch:
        """Compute this shard's partial sum, inside an open region."""
        config, head_size = self.config, self.config.attention_heads.size
        segments = resolve_segments(x.shape[0], context.positions, context.segments)
        if segments.shape[0] != source.segments.shape[0]:
            raise ValueError(
                f"The tokens make {segments.shape[0]} rows, but the source makes "
                f"{source.segments.shape[0]}. Give positions and source_positions equally many."
            )
        query_seed, memory_seed, score_seed, output_seed = split_seed(seed, 4)
        # Sharded: this shard's heads, as (batch, length, heads, channels).
        query = self.query.local(x, query_seed).reshape((*segments.shape, -1, head_size))
        window, scale = popxl.constant(config.max_positions), popxl.constant(head_size**-0.5)
        if source.cache:
            y = self._attend_to_cache(query, source, window, scale)
        else:
            y = kernels.attention(
                [query, *self._keys_and_values(source, memory_seed)],
                segments,
                window,
                scale,
                self.sharded_dropout(score_seed, config.dropout.attention),
                config.execution.fused,
                config.execution.attention_serialisation,
                key_segments=source.segments,
            )
        partial = self.output.local(y.reshape((x.shape[0], -1)), output_seed)
        return Branch(partial, self.parameter("bias", x.dtype))

    def _keys_and_values(self, source: Source, seed: Optional[Tensor]) -> Sequence[Tensor]:
        assert source.memory is not None
        heads, both = self.config.attention_heads, self.key_value.local(source.memory, seed)
        both = both.reshape((*source.segments.shape, -1, heads.size))
        return ops.split(both, heads.per_shard("kv", self.group.size), axis=2)

    def _attend_to_cache(
        self, query: Tensor, source: Source, window: Tensor, scale: Tensor
    ) -> Tensor:
        cache, positions, slots = source.cache, source.positions, source.segments[:, 0]
        assert cache and positions is not None
        fused = self.config.execution.fused
        if source.memory is not None:
            new = self._keys_and_values(source, None)
            cache = kernels.write_cache(cache, new, slots, positions, fused)
        # The cache is read causally, so a query at the source's last position sees all of it.
        last = ops.max(positions, axis=1, keepdims=True)
        return kernels.read_cache(query, cache, slots, last, window, scale, fused)


class GPTJDecoderBlockTP(Layer):
    """Attention and feed-forward: in parallel with one all-reduce, or in sequence with one each.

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

        `cache` is self-attention's keys and values, followed by cross-attention's.
        """
        self.check_hidden_states(x)
        seeds = split_seed(seed, 3)
        context = Context(positions, segments, window, scale, cache and cache[:2])
        if self.config.parallel_block:
            return self._add_parallel_branches(x, context, seeds[0])

        attend = functools.partial(self.attention.branch, context=context)
        x = self._add_branch(x, self.norm, attend, positions, seeds[0])
        if self.config.encoder:
            check_both_segments(segments, source_segments)
            source = self._source(memory, source_segments, source_positions, cache and cache[2:])
            attend = functools.partial(self.cross_attention.branch, context=context, source=source)
            x = self._add_branch(x, self.cross_norm, attend, positions, seeds[1])
        elif memory is not None:
            raise ValueError("This block has no cross-attention, so it takes no memory.")
        return self._add_branch(x, self.second_norm, self.feed_forward.branch, positions, seeds[2])

    def _add_parallel_branches(self, x: Tensor, context: Context, seed: Optional[Tensor]) -> Tensor:
        """Add attention and feed-forward of the same input to the residual, as GPT-J does."""
        attention_seed, feed_forward_seed, output_seed = split_seed(seed, 3)
        # Identical. Opens the region, once for each norm.
        normed = self.open_region(self.norm(x), context.positions)
        attention = self.attention.branch(normed, attention_seed, context)
        if not self.config.shared_norm:
            normed = self.open_region(self.second_norm(x), context.positions)
        feed_forward = self.feed_forward.branch(normed, feed_forward_seed)
        # Partial sums.
        mask_seeds = split_seed(output_seed, 2)
        attention = self._dropout_before_sum(attention, mask_seeds[0])
        feed_forward = self._dropout_before_sum(feed_forward, mask_seeds[1])
        # Closes the region: one all-reduce serves both branches. Identical from here on.
        y = self.close_region(attention.partial + feed_forward.partial)
        return x + feed_forward.add_bias(attention.add_bias(y))

    def _add_branch(
        self,
        x: Tensor,
        norm: Norm,
        branch: Callable[[Tensor, Optional[Tensor]], Branch],
        positions: Optional[Tensor],
        seed: Optional[Tensor],
    ) -> Tensor:
        """Add one branch to the residual, with its norm before the branch or after the sum."""
        branch_seed, output_seed = split_seed(seed, 2)
        # Identical. Opens the region.
        inside = self.open_region(norm(x) if self.config.norm_first else x, positions)
        # Closes it with an all-reduce. Identical from here on.
        y = x + _close_branch(self, branch(inside, branch_seed), output_seed)
        return y if self.config.norm_first else norm(y)

    def _dropout_before_sum(self, branch: Branch, seed: Optional[Tensor]) -> Branch:
        """Apply the residual dropout early. The mask is identical, so the sum is the same."""
        (partial, bias), rate = branch, self.config.dropout.residual
        if seed is None or not rate:
            return branch
        mask = dropout_mask(partial.shape, partial.dtype, seed, rate)
        return Branch(partial * mask, None if bias is None else bias * self.local_tokens(mask))

    def _source(
        self,
        memory: Optional[Tensor],
        segments: Optional[Tensor],
        positions: Optional[Tensor],
        cache: Optional[Sequence[Tensor]],
    ) -> Source:
        if memory is not None:
            self.check_hidden_states(memory)
            # Opens cross-attention's region on its second input, whose gradient is also a sum.
            memory = self.open_region(memory, positions if segments is None else segments)
            segments = resolve_segments(memory.shape[0], positions, segments, "source_")
        elif not cache:
            raise ValueError("A block with cross-attention needs `memory`, the encoder's output.")
        assert segments is not None  # With a cache they are its slots.
        return Source(memory, segments, positions, cache)


class EncoderBlockTP(GPTJDecoderBlockTP):
    """A block in which each token attends to its whole segment. Takes the whole model's config."""

    scope = "encoder.blocks.#"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.of_encoder())
