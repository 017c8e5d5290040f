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
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Callable, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, TensorByRef, ops

from . import kernels
from .config import ACTIVATIONS, ModelConfig
from .layers.grouped_heads import separate_heads, zero_padded_heads
from .layers.layer import (
    Layer,
    check_both_segments,
    check_segments_have_positions,
    dropout_mask,
    resolve_segments,
    split_seed,
)
from .layers.norm import Norm, norm_init, rms_norm
from .layers.positions import distance_buckets, rotate
from .layers.projection import Projection
from .layers.quantized import split_unit
from .parallel.arguments import check_sizes
from .parallel.parameter import COLUMNS, ROWS, Parameter, Split, xavier_normal
from .plain_attention import DistanceBias, Sequences

if TYPE_CHECKING:
    Cache = Optional[Sequence[Tensor]]
else:  # PopXL compares annotations by identity, which `List[TensorByRef]` does not keep.
    Cache = TensorByRef


class Context(NamedTuple):
    """Self-attention's inputs besides the hidden states. None selects the default."""

    #: (batch, length). By default the tokens are one sequence.
    positions: Optional[Tensor]
    #: (batch, length). A token attends only to its own segment.
    segments: Optional[Tensor]
    #: Scalars, so that one graph serves blocks that differ in them. By default, the first block's.
    window: Optional[Tensor]
    scale: Optional[Tensor]
    #: Keys and values, each (pages, page size, heads, channels), written in place.
    cache: Optional[Sequence[Tensor]] = None
    #: With a cache, whose the tokens are, packed for `Sequences.unpack`.
    sequences: Optional[Tensor] = None
    #: A scalar too: 1 in the config's `local_blocks`, and 0 in the others.
    is_local: Optional[Tensor] = None


class Source(NamedTuple):
    """Cross-attention's inputs from the encoder."""

    #: The encoder's output, inside an open region. None if the cache holds its keys and values.
    memory: Optional[Tensor]
    #: (batch, length). A token attends to the source with its segment.
    segments: Optional[Tensor]
    cache: Optional[Sequence[Tensor]]
    #: With a cache: the source of each of the context's sequences.
    sequences: Optional[Tensor]


class Branch(NamedTuple):
    """A branch's output before its region is closed."""

    partial: Tensor  # this shard's term of the sum
    bias: Optional[Tensor]  # identical, so it is added once, after the all-reduce

    def add_bias(self, total: Tensor) -> Tensor:
        return total if self.bias is None else total + self.bias


def _close_branch(
    layer: Layer, branch: Branch, seed: Optional[Tensor], norm: Optional[Norm] = None
) -> Tensor:
    """Close the region with an all-reduce, then apply the bias, any norm and the dropout."""
    y = branch.add_bias(layer.close_region(branch.partial))
    y = norm(y) if norm else y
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
        inputs, has_bias = 2 if config.gated else 1, config.feed_forward_bias  # A gate comes first.
        columns, rows = Split(COLUMNS, shards, unit, inputs), Split(ROWS, shards, unit)
        self.intermediate = Projection(
            config, "feed_forward.intermediate", width, inputs * units, columns, has_bias
        )
        self.output = Projection(config, "feed_forward.output", units, width, rows)
        if has_bias:
            self.declare_unsplit("bias")

    def build(self, x: Tensor, seed: Optional[Tensor] = None) -> Tensor:
        branch_seed, output_seed = split_seed(seed, 2)
        return _close_branch(self, self.branch(self.open_region(x), branch_seed), output_seed)

    def branch(self, x: Tensor, seed: Optional[Tensor]) -> Branch:
        """Compute this shard's partial sum, inside an open region."""
        input_seed, hidden_seed, output_seed = split_seed(seed, 3)
        # Sharded: this shard's hidden units.
        hidden = self.intermediate.local(x, input_seed)
        if self.config.gated:
            gate, gated = ops.split(hidden, 2, axis=1)
            hidden = ACTIVATIONS[self.config.activation](gate) * gated
        else:
            hidden = ACTIVATIONS[self.config.activation](hidden)
        if dropout := self.sharded_dropout(hidden_seed, self.config.dropout.activation):
            hidden = ops.dropout(hidden, *dropout)
        return Branch(self.output.local(hidden, output_seed), self.optional("bias", x.dtype))


class GPTJSelfAttentionTP(Layer):
    """The self-attention branch, split by heads."""

    scope = "blocks.#.attention"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width, heads, shards = config.hidden_size, config.attention_heads, self.group.size
        columns, rows = heads.column_split("qkv", shards), heads.row_split(shards)
        sizes = width, heads.width("qkv"), columns
        self.qkv = _QueryKeyValue(
            config, "attention.qkv", *sizes, bias=config.qkv_bias, ends_in_values=True
        )
        self.output = Projection(config, "attention.output", heads.width("q"), width, rows)
        if config.attention_output_bias:
            self.declare_unsplit("bias")
        for name in ("query_norm", "key_norm") if config.head_norms else ():
            # Each shard applies them to other heads, so their gradients are summed.
            self.declare(name, Parameter((heads.size,), init=norm_init(config), summed=True))
        if config.distance_buckets:
            by_head = replace(rows, axis=COLUMNS, unit=1)
            shape = config.distance_buckets, heads.query
            self.declare("distance_bias", Parameter(shape, by_head, xavier_normal))

    def build(
        self,
        x: Tensor,
        positions: Optional[Tensor] = None,
        segments: Optional[Tensor] = None,
        window: Optional[Tensor] = None,
        scale: Optional[Tensor] = None,
        seed: Optional[Tensor] = None,
        is_local: Optional[Tensor] = None,
    ) -> Tensor:
        self.check_hidden_states(x)
        branch_seed, output_seed = split_seed(seed, 2)
        context = Context(positions, segments, window, scale, is_local=is_local)
        branch = self.branch(self.open_region(x, positions), branch_seed, context)
        return _close_branch(self, branch, output_seed)

    def branch(self, x: Tensor, seed: Optional[Tensor], context: Context) -> Branch:
        """Compute this shard's partial sum, inside an open region."""
        config, fused = self.config, self.config.execution.fused
        positions, segments, window, scale, is_local = self._fill_defaults(context, x.shape[0])
        input_seed, score_seed, output_seed = split_seed(seed, 3)
        # Sharded: this shard's heads, as (batch, length, heads, channels).
        qkv = self.qkv.local(x, input_seed)
        query, key, value = separate_heads(config, qkv, "qkv", positions.shape)
        if config.head_norms:
            query = rms_norm(config, query, self.parameter("query_norm", x.dtype))
            key = rms_norm(config, key, self.parameter("key_norm", x.dtype))
        if config.rotary_dim:
            query, key = rotate(config, [query, key], positions, is_local)
        table = self.optional("distance_bias", x.dtype)
        bias = None if table is None else DistanceBias(table, distance_buckets(config))
        if context.cache and context.sequences is not None:
            query, *new = (t.reshape((-1, *t.shape[2:])) for t in (query, key, value))
            sequences = Sequences.unpack(context.sequences)
            cache = kernels.write_pages(context.cache, new, sequences, fused)
            y = kernels.paged_attention(query, cache, sequences, window, scale, fused, bias)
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
                bias=bias,
            )
        y = zero_padded_heads(config, y.reshape((x.shape[0], -1)))
        return Branch(self.output.local(y, output_seed), self.optional("bias", x.dtype))

    def _fill_defaults(self, context: Context, tokens: int) -> Tuple[Any, ...]:
        """Return the checked positions and segments, and the block's scalars."""
        config = self.config
        positions, segments, window, scale, cache, _, is_local = context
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
        differ = {
            "`window`": window is None and len({min(n, longest) for n in config.windows}) > 1,
            "`scale`": scale is None and config.scores_shrink_with_depth,
            "`is_local`": is_local is None and 0 < len(config.local_blocks) < config.layers,
        }
        if any(differ.values()):
            warnings.warn(
                "This model's blocks differ in their window or scale or rotation, and the first "
                f"block's are assumed. Pass {' and '.join(filter(differ.get, differ))}, "
                "as GPTJModelTP does.",
                stacklevel=2,
            )
        window = popxl.constant(config.window(block=0)) if window is None else window
        scale = popxl.constant(config.score_scale(block=0)) if scale is None else scale
        if is_local is None and 0 in config.local_blocks:
            is_local = popxl.constant(1.0)
        return positions, segments, window, scale, is_local


class _QueryKeyValue(Projection):
    def _bias(self, dtype: popxl.dtype) -> Tensor:
        """Zero the key bias on non-rotary channels.

        It has no effect on the softmax, and Pythia's is large enough to ruin half precision.
        """
        bias, heads = super()._bias(dtype), self.config.attention_heads
        if self.config.head_norms or heads.sharers(self.group.size) > 1:
            return bias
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
        has_bias = config.cross_attention_bias

        def by_columns(name: str, parts: str) -> Projection:
            columns = heads.column_split(parts, shards)
            return Projection(
                config, name, width, heads.width(parts), columns, has_bias, "v" in parts
            )

        self.query = by_columns("cross_attention.query", "q")
        self.key_value = by_columns("cross_attention.key_value", "kv")
        rows = heads.row_split(shards)
        self.output = Projection(config, "cross_attention.output", heads.width("q"), width, rows)
        if has_bias:
            self.declare_unsplit("bias")

    def branch(self, x: Tensor, seed: Optional[Tensor], context: Context, source: Source) -> Branch:
        """Compute this shard's partial sum, inside an open region."""
        config = self.config
        segments = resolve_segments(x.shape[0], context.positions, context.segments)
        query_seed, memory_seed, score_seed, output_seed = split_seed(seed, 4)
        # Sharded: this shard's heads, as (batch, length, heads, channels).
        (query,) = separate_heads(config, self.query.local(x, query_seed), "q", segments.shape)
        window, scale = popxl.constant(config.max_positions), popxl.constant(config.score_scale(0))
        if source.cache:
            y = self._attend_to_cache(query, context, source, window, scale)
        else:
            assert source.memory is not None and source.segments is not None
            if segments.shape[0] != source.segments.shape[0]:
                raise ValueError(
                    f"The tokens make {segments.shape[0]} rows, but the source makes "
                    f"{source.segments.shape[0]}. Give positions and source_positions equally many."
                )
            both = self.key_value.local(source.memory, memory_seed)
            y = kernels.attention(
                [query, *separate_heads(config, both, "kv", source.segments.shape)],
                segments,
                window,
                scale,
                self.sharded_dropout(score_seed, config.dropout.attention),
                config.execution.fused,
                config.execution.attention_serialisation,
                key_segments=source.segments,
            )
        y = zero_padded_heads(config, y.reshape((x.shape[0], -1)))
        return Branch(self.output.local(y, output_seed), self.optional("bias", x.dtype))

    def _attend_to_cache(
        self, query: Tensor, context: Context, source: Source, window: Tensor, scale: Tensor
    ) -> Tensor:
        cache, fused = source.cache, self.config.execution.fused
        assert cache and source.sequences is not None and context.sequences is not None
        sources = Sequences.unpack(source.sequences)
        if source.memory is not None:
            both = self.key_value.local(source.memory, None)
            new = separate_heads(self.config, both, "kv", both.shape[:1])
            cache = kernels.write_pages(cache, new, sources, fused)
        # Each sequence has one token. Taken for the last of the source, it sees all of that.
        readers = sources._replace(query_starts=Sequences.unpack(context.sequences).query_starts)
        query = query.reshape((-1, *query.shape[2:]))
        return kernels.paged_attention(query, cache, readers, window, scale, fused)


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
        self.output_norm = Norm(config) if config.output_norms else None
        self.second_output_norm = Norm(config) if config.output_norms else None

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
        is_local: Optional[Tensor] = None,
        sequences: Optional[Tensor] = None,
        source_sequences: Optional[Tensor] = None,
    ) -> Tensor:
        """`Context` and `Source` describe the arguments. Without a seed there is no dropout.

        `cache` is self-attention's keys and values, followed by cross-attention's.
        """
        self.check_hidden_states(x)
        if seed is not None and self.config.dropout.layer:
            raise ValueError("Dropping whole blocks is not implemented. Set dropout.layer to 0.")
        seeds, own_cache = split_seed(seed, 3), cache and cache[:2]
        context = Context(positions, segments, window, scale, own_cache, sequences, is_local)
        if self.config.parallel_block:
            return self._add_parallel_branches(x, context, seeds[0])

        attend = functools.partial(self.attention.branch, context=context)
        x = self._add_branch(x, self.norm, attend, positions, seeds[0], self.output_norm)
        if self.config.encoder:
            source = Source(memory, source_segments, cache and cache[2:], source_sequences)
            source = self._opened(source, source_positions, segments)
            attend = functools.partial(self.cross_attention.branch, context=context, source=source)
            x = self._add_branch(x, self.cross_norm, attend, positions, seeds[1])
        elif memory is not None:
            raise ValueError("This block has no cross-attention, so it takes no memory.")
        feed, last_norm = self.feed_forward.branch, self.second_output_norm
        return self._add_branch(x, self.second_norm, feed, positions, seeds[2], last_norm)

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
        output_norm: Optional[Norm] = None,
    ) -> Tensor:
        """Add one branch to the residual, with its norm before the branch or after the sum."""
        branch_seed, output_seed = split_seed(seed, 2)
        # Identical. Opens the region.
        inside = self.open_region(norm(x) if self.config.norm_first else x, positions)
        # Closes it with an all-reduce. Identical from here on.
        y = x + _close_branch(self, branch(inside, branch_seed), output_seed, output_norm)
        return y if self.config.norm_first else norm(y)

    def _dropout_before_sum(self, branch: Branch, seed: Optional[Tensor]) -> Branch:
        """Apply the residual dropout early. The mask is identical, so the sum is the same."""
        (partial, bias), rate = branch, self.config.dropout.residual
        if seed is None or not rate:
            return branch
        mask = dropout_mask(partial.shape, partial.dtype, seed, rate)
        return Branch(partial * mask, None if bias is None else bias * self.local_tokens(mask))

    def _opened(
        self, source: Source, positions: Optional[Tensor], own_segments: Optional[Tensor]
    ) -> Source:
        """Open cross-attention's region on its second input, whose gradient is also a sum."""
        memory, segments = source.memory, source.segments
        if not source.cache:
            check_both_segments(own_segments, segments)
        if memory is None:
            if not source.cache:
                raise ValueError(
                    "A block with cross-attention needs `memory`, the encoder's output."
                )
            return source
        self.check_hidden_states(memory)
        memory = self.open_region(memory, positions if segments is None else segments)
        segments = resolve_segments(memory.shape[0], positions, segments, "source_")
        return source._replace(memory=memory, segments=segments)


class EncoderBlockTP(GPTJDecoderBlockTP):
    """A block in which each token attends to its whole segment. Takes the whole model's config."""

    scope = "encoder.blocks.#"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config.of_encoder())
