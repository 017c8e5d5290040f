"""The attention branch."""

import warnings
from typing import TYPE_CHECKING, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, TensorByRef, ops
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_tables

from .. import kernels
from ..config import ModelConfig
from ..parallel.linear import ColumnParallelLinear, RowParallelLinear
from .branches import Branch, merge, split_seed
from .layer import Layer
from .linears import configured, project
from .rows import check_positioned, segments_of

if TYPE_CHECKING:
    Cache = Optional[Sequence[Tensor]]
else:  # PopXL compares annotations by identity, which `List[TensorByRef]` does not keep.
    Cache = TensorByRef


class Context(NamedTuple):
    """Where tokens stand, and what they may see. What is None has a default."""

    #: (batch, length). By default the tokens are one sequence.
    positions: Optional[Tensor]
    #: (batch, length). A token sees only its own segment. With a cache, that is its slot there.
    segments: Optional[Tensor]
    #: Scalars, so that one graph serves layers that differ in them. By default, the first's.
    window: Optional[Tensor]
    scale: Optional[Tensor]
    #: Keys and values, written in place: see `GPTJSelfAttentionTP.cache_shape`.
    cache: Optional[Sequence[Tensor]]


def window_size(config: ModelConfig, layer: int = 0) -> int:
    return min([config.max_positions, *config.windows[layer : layer + 1]])


def score_scale(config: ModelConfig, layer: int = 0) -> float:
    scale = config.head_size**-0.5 if config.scaled_scores else 1.0
    return scale / (layer + 1) if config.scores_shrink_with_depth else scale


def attention_dropout(layer: Layer, seed: Optional[Tensor]) -> Optional[Tuple[Tensor, float]]:
    rate = layer.config.dropout.attention
    return None if seed is None or not rate else (layer.group.own_seed(seed), rate)


class _QueryKeyValue(ColumnParallelLinear):
    def __init__(self, config: ModelConfig) -> None:
        width, shards = config.hidden_size, config.execution.tensor_parallel
        super().__init__(
            width, 3 * width, shards, bias=config.qkv_bias, unit=config.head_size, sections=3
        )
        self._config = config

    def _bias(self, dtype: popxl.dtype) -> Tensor:
        return self.useful_part(super()._bias(dtype))

    def useful_part(self, bias: Tensor) -> Tensor:
        """Without the part that softmax cancels: that of the keys' channels which do not turn.

        Pythia's is so large that half precision would round away the keys beneath it.
        """
        kept = np.ones(bias.shape).reshape(3, -1, self._config.head_size)
        kept[1, :, self._config.rotary_dim :] = 0
        return bias * popxl.constant(kept.ravel(), bias.dtype)


class GPTJSelfAttentionTP(Layer):
    """Each shard holds whole heads: their columns of the fused QKV, and rows of the output."""

    scope = "blocks.#.attention"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        width, shards, head = config.hidden_size, self.group.size, config.head_size
        output = RowParallelLinear(width, width, shards, bias=False, unit=head)
        qkv = _QueryKeyValue(config)
        self.qkv = configured(config, "attention.qkv", qkv, qkv.useful_part)
        self.output = configured(config, "attention.output", output)
        if config.attention_output_bias:
            self.declare_on_stream("bias")

    @staticmethod
    def cache_shape(config: ModelConfig, slots: int) -> Tuple[int, ...]:
        """Of one layer's keys, or values, on one shard. A slot's last place takes the padding."""
        heads = -(-config.heads // config.execution.tensor_parallel)
        return slots, config.max_positions + 1, heads, config.head_size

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
        self.check_stream(x)
        inner_seed, output_seed = split_seed(seed, 2)
        context = Context(positions, segments, window, scale, cache)
        branch = self.branch(self.enter(x, positions), context, inner_seed)
        return merge(self, [branch], output_seed)

    def branch(self, x: Tensor, context: Context, seed: Optional[Tensor]) -> Branch:
        """The part that lies inside a split region."""
        config, fused = self.config, self.config.execution.fused
        positions, segments, window, scale = self._with_defaults(context, x)
        input_seed, score_seed, output_seed = split_seed(seed, 3)
        by_head = project(self.qkv, x, input_seed).reshape((*positions.shape, -1, config.head_size))
        qkv = ops.split(by_head, 3, axis=2)
        if config.rotary_dim:
            # In float32 and then cast: the addons' own constants may have float16 angles.
            exact = trig_tables(config.max_positions, config.rotary_dim, config.rotary_base)
            tables = [popxl.constant(table, x.dtype) for table in exact]
            sin, cos = (ops.gather(table, positions, zero_OOR=True) for table in tables)
            qkv[:2] = [rotary_pos_embed(t, sin, cos, config.rotary_dim) for t in qkv[:2]]
        if context.cache:
            slots = segments[:, 0]
            cache = kernels.write_cache(context.cache, qkv[1:], slots, positions, fused)
            y = kernels.read_cache(qkv[0], cache, slots, positions, window, scale, fused)
        else:
            y = kernels.attention(
                qkv,
                segments,
                window,
                scale,
                attention_dropout(self, score_seed),
                fused,
                config.execution.attention_serialisation,
                key_segments=None if config.causal else segments,
            )
        partial = project(self.output, y.reshape((x.shape[0], -1)), output_seed)
        return Branch(
            partial, self.parameter("bias", x.dtype) if config.attention_output_bias else None
        )

    def _with_defaults(self, context: Context, x: Tensor) -> Tuple[Tensor, ...]:
        positions, segments, window, scale, _ = context
        check_positioned(positions, segments)
        segments = segments_of(x.shape[0], positions, segments)
        if positions is None:
            if x.shape[0] > self.config.max_positions:
                raise ValueError(
                    f"One sequence of {x.shape[0]} tokens exceeds the model's "
                    f"{self.config.max_positions} positions. For several, pass positions."
                )
            positions = popxl.constant(np.arange(x.shape[0])[None])
        config = self.config
        reach = config.max_positions if context.cache else positions.shape[1]
        windows_differ = len({min(size, reach) for size in config.windows}) > 1
        if (window is None and windows_differ) or (
            scale is None and config.scores_shrink_with_depth
        ):
            warnings.warn(
                "This model's blocks differ in their window or scale, and the first block's are "
                "assumed. Pass `window` and `scale`, as GPTJModelTP does.",
                stacklevel=2,
            )
        return (
            positions,
            segments,
            popxl.constant(window_size(config)) if window is None else window,
            popxl.constant(score_scale(config)) if scale is None else scale,
        )
