"""The language-model head, which turns hidden states into logits or losses."""

from typing import Any, Optional, Tuple

import popxl
from popxl import Tensor, ops

from .. import kernels
from ..config import ModelConfig
from ..parallel.embedding import vocabulary_table
from ..parallel.loss import losses_from_statistics
from ..parallel.parameter import Parameter
from ..quantization import MEANS, SPREADS, count_groups, quantize_head
from .embeddings import vocabulary_init
from .layer import Layer
from .projection import QuantizedPart, declare_quantized, pad_to_groups, quantized_weight


class Head(Layer):
    """Split by vocabulary: each shard computes its own columns of the logits."""

    scope = "head"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shape, multiple = (config.vocab_size, config.hidden_size), config.vocab_multiple
        table = vocabulary_table(*shape, self.group.size, multiple, vocabulary_init(config))
        if config.rounds_head:
            assert table.split
            in_groups = config.vocab_size, count_groups(config.hidden_size)
            declare_quantized(self, in_groups, table.split, 8, quantize_head)
            for name in (MEANS, SPREADS):
                self.declare(name, QuantizedPart(shape[1:], quantizer=quantize_head))
        else:
            self.declare("weight", table)
        if config.head_bias:
            self.declare("bias", Parameter((config.vocab_size,), table.split))

    def build(self, x: Tensor, labels: Optional[Tensor] = None) -> Tensor:
        """Return the logits, gathered and without padding, or with `labels` each token's loss."""
        x = self.open_region(x, labels)
        if self.config.scaled_output:
            x = x * self.config.hidden_size**-0.5
        if labels is None:
            return self._logits(x)
        return self._losses(x, _cast(labels, popxl.int32).flatten())

    def _logits(self, x: Tensor) -> Tensor:
        config = self.config
        if config.rounds_head:
            x, offset = self._standardise(x)
            operands = x, quantized_weight(self, 8), self.optional("bias", x.dtype)
            logits = kernels.quantized_product(*operands, config.execution.fused) + offset
        else:
            # Decoding can pack a weight only if it is stored in the type of the product.
            held = config.dtype if config.tied_head else config.logits_dtype
            weight, bias = self.parameter("weight", held), self.optional("bias", held)
            x, weight = (_cast(t, config.logits_dtype) for t in (x, weight))
            logits = kernels.linear(x, weight, None if bias is None else _cast(bias, x.dtype))
        return self.group.gather(logits)[:, : config.vocab_size]

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        statistics = kernels.head_statistics(*self._kernel_arguments(x, labels))
        return losses_from_statistics(*statistics, labels, self.config.vocab_size, self.group)

    def _kernel_arguments(self, x: Tensor, labels: Tensor) -> Tuple[Any, ...]:
        config = self.config
        if config.rounds_head:
            weight = kernels.dequantized(quantized_weight(self, 8), x.dtype, config.execution.fused)
            x = _cast(self._standardise(x)[0], x.dtype)
        else:
            weight = self.parameter("weight", x.dtype)
            if config.offset_logits and x.dtype != popxl.float32:
                weight = self._centre(weight)
        bias = self.optional("bias", x.dtype)
        first_class = self.group.shard_index() * weight.shape[0]
        return x, weight, bias, labels, first_class, config.vocab_size, config.execution.fused

    def _standardise(self, x: Tensor) -> Tuple[Tensor, Tensor]:
        """Return `x` scaled for `quantize_head`'s weights, and the offset to add to its logits."""
        x = _cast(x, popxl.float32)
        offset = ops.sum(x * self.parameter(MEANS, x.dtype), axis=1, keepdims=True)
        return pad_to_groups(x * self.parameter(SPREADS, x.dtype), x.shape[1]), offset

    def _centre(self, weight: Tensor) -> Tensor:
        """Subtract the mean row. That removes the logits' common offset, and changes no loss."""
        own_mean = ops.mean(weight.detach(), axis=0)
        return weight - self.group.close(own_mean / self.group.size).detach()


class ScoringHead(Head):
    """With labels, returns two rows: each token's loss, and 1 if its label has the top logit."""

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        total, picked, top, choice = kernels.head_scores(*self._kernel_arguments(x, labels))
        losses = losses_from_statistics(total, picked, labels, self.config.vocab_size, self.group)
        # Of equal logits the first wins, as in greedy decoding.
        is_top = ops.equal(top, self.group.largest(top))
        beyond = popxl.constant(self.config.vocab_size)
        first = -self.group.largest(-ops.where(is_top, choice, beyond))
        hits = ops.cast(ops.equal(first, labels), popxl.float32)
        return ops.concat([losses, hits]).reshape((2, -1))


def _cast(t: Tensor, dtype: popxl.dtype) -> Tensor:
    return t if t.dtype == dtype else ops.cast(t, dtype)
