"""From the residual stream to logits, or straight to losses."""

from typing import Any, Optional, Tuple

import popxl
from popxl import Tensor, ops

from .. import kernels
from ..config import ModelConfig
from ..parallel.embedding import vocabulary_table
from ..parallel.loss import losses_from_statistics
from ..parallel.parameter import Parameter
from ..quantization import MEANS, SPREADS, quantize_head
from .embeddings import initial_vectors
from .layer import Layer
from .quantized import Part, codes_of, declare_codes, groups_in, padded_to_groups


class Head(Layer):
    """Each shard scores its own part of the vocabulary."""

    scope = "head"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shape, multiple = (config.vocab_size, config.hidden_size), config.vocab_multiple
        table = vocabulary_table(*shape, self.group.size, multiple, initial_vectors(config))
        if config.weight_bits:
            assert table.split
            declare_codes(self, (shape[0], groups_in(shape[1])), table.split, 8, quantize_head)
            for name in (MEANS, SPREADS):
                self.declare(name, Part(shape[1:], encode=quantize_head))
        else:
            self.declare("weight", table)
        if config.head_bias:
            self.declare("bias", Parameter((config.vocab_size,), table.split))

    def build(self, x: Tensor, labels: Optional[Tensor] = None) -> Tensor:
        """All the logits, gathered and without padding, or with `labels` each token's loss."""
        x = self.enter(x, labels)
        if labels is None:
            return self._logits(x)
        return self._losses(x, _as(labels, popxl.int32).flatten())

    def _logits(self, x: Tensor) -> Tensor:
        config = self.config
        if config.weight_bits:
            x, common = self._standardised(x)
            operands = x, codes_of(self, 8), self._bias(x.dtype)
            logits = kernels.quantized_product(*operands, config.execution.fused) + common
        else:
            # Decoding can pack only a weight that is held in the type that it is multiplied in.
            held = config.dtype if config.tied_head else config.logits_dtype
            weight, bias = self.parameter("weight", held), self._bias(held)
            x, weight = (_as(t, config.logits_dtype) for t in (x, weight))
            logits = kernels.linear(x, weight, None if bias is None else _as(bias, x.dtype))
        return self.group.gather(logits)[:, : config.vocab_size]

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        statistics = kernels.head_statistics(*self._operands(x, labels))
        return losses_from_statistics(*statistics, labels, self.config.vocab_size, self.group)

    def _operands(self, x: Tensor, labels: Tensor) -> Tuple[Any, ...]:
        config = self.config
        if config.weight_bits:
            weight = kernels.dequantized(codes_of(self, 8), x.dtype, config.execution.fused)
            x = _as(self._standardised(x)[0], x.dtype)
        else:
            weight = self.parameter("weight", x.dtype)
            if config.offset_logits and x.dtype != popxl.float32:
                weight = self._centred(weight)
        bias = self._bias(x.dtype)
        first_class = self.group.shard_index() * weight.shape[0]
        return x, weight, bias, labels, first_class, config.vocab_size, config.execution.fused

    def _bias(self, dtype: popxl.dtype) -> Optional[Tensor]:
        return self.parameter("bias", dtype) if self.config.head_bias else None

    def _standardised(self, x: Tensor) -> Tuple[Tensor, Tensor]:
        """The input for the weights of `quantize_head`, and what each logit of a row then lacks."""
        x = _as(x, popxl.float32)
        common = ops.sum(x * self.parameter(MEANS, x.dtype), axis=1, keepdims=True)
        return padded_to_groups(x * self.parameter(SPREADS, x.dtype), x.shape[1]), common

    def _centred(self, weight: Tensor) -> Tensor:
        """Less the mean row. That takes the offset from the logits, and changes no loss."""
        own_mean = ops.mean(weight.detach(), axis=0)
        return weight - self.group.close(own_mean / self.group.size).detach()


class ScoringHead(Head):
    """With labels, gives two rows: each token's loss, and 1 if its label is the first choice."""

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        total, picked, top, choice = kernels.head_scores(*self._operands(x, labels))
        losses = losses_from_statistics(total, picked, labels, self.config.vocab_size, self.group)
        # Of equal logits the first wins, as in greedy decoding.
        is_top = ops.equal(top, self.group.largest(top))
        beyond = popxl.constant(self.config.vocab_size)
        first = -self.group.largest(-ops.where(is_top, choice, beyond))
        hits = ops.cast(ops.equal(first, labels), popxl.float32)
        return ops.concat([losses, hits]).reshape((2, -1))


def _as(t: Tensor, dtype: popxl.dtype) -> Tensor:
    return t if t.dtype == dtype else ops.cast(t, dtype)
