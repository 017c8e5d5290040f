"""The language-model head, which turns hidden states into logits or losses."""

from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops

from .. import kernels
from ..config import ModelConfig
from ..families.family import HEAD
from ..parallel.embedding import vocabulary_table
from ..parallel.loss import losses_from_statistics
from ..parallel.parameter import Parameter
from ..quantization import MEANS, SPREADS, HeadScheme, count_groups
from .embeddings import vocabulary_init
from .layer import Layer
from .quantized import QuantizedPart, declare_quantized, pad_to_groups, quantized_weight
from .token_rows import TokenRows


class _Classes(NamedTuple):
    """The arguments of the head's kernels, for the vocabulary or for LoRA's `TokenRows`."""

    x: Tensor
    weight: Tensor
    bias: Optional[Tensor]
    labels: Tensor
    first_class: Tensor
    classes: int
    fused: bool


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
            scheme = HeadScheme(config.hidden_size)
            declare_quantized(self, in_groups, table.split, 8, scheme)
            for name in (MEANS, SPREADS):
                self.declare(name, QuantizedPart(shape[1:], scheme=scheme))
        else:
            self.declare("weight", table)
        if config.head_bias:
            self.declare("bias", Parameter((config.vocab_size,), table.split))
        self.adapter = TokenRows.for_table(config, HEAD)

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
        logits = self.group.gather(logits)[:, : config.vocab_size]
        if self.adapter is None:
            return logits
        rows, first_class = self.adapter.parameter("weight", held), self._first_class(weight)
        _, bias = self.adapter.split_bias(bias, first_class, weight.shape[0], held)
        own = kernels.linear(
            x, _cast(rows, x.dtype), None if bias is None else _cast(bias, x.dtype)
        )
        is_own, places = self.adapter.find(popxl.constant(np.arange(config.vocab_size)))
        return ops.where(
            is_own, ops.gather(self.group.gather(own), places, 1, zero_OOR=True), logits
        )

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        parts = [kernels.head_statistics(*part) for part in self._parts(x, labels)]
        return self._joint_losses(parts, labels)

    def _joint_losses(self, parts: Sequence[Sequence[Tensor]], labels: Tensor) -> Tensor:
        """Return the losses, from each of the `_parts`' log-sum-exp and its label's logit."""
        total, picked = parts[0][:2]
        if self.adapter is not None:
            own_total, own_picked = parts[1][:2]
            top = _larger(total.detach(), own_total.detach())
            total = ops.log(ops.exp(total - top) + ops.exp(own_total - top)) + top
            picked = ops.where(self.adapter.find(labels)[0], own_picked, picked)
        return losses_from_statistics(total, picked, labels, self.config.vocab_size, self.group)

    def _parts(self, x: Tensor, labels: Tensor) -> List[_Classes]:
        """Return the vocabulary, and after it any rows that are trained in place of its own."""
        config, fused = self.config, self.config.execution.fused
        if config.rounds_head:
            weight = kernels.dequantized(quantized_weight(self, 8), x.dtype, fused)
            x = _cast(self._standardise(x)[0], x.dtype)
        else:
            weight = self.parameter("weight", x.dtype)
        bias, first_class = self.optional("bias", x.dtype), self._first_class(weight)
        parts = [_Classes(x, weight, bias, labels, first_class, config.vocab_size, fused)]
        if self.adapter is not None:
            rows, count = self.adapter.parameter("weight", x.dtype), self.adapter.count
            hiding, bias = self.adapter.split_bias(bias, first_class, weight.shape[0], x.dtype)
            is_labelled = ops.greater(labels, popxl.constant(-1))
            places = ops.where(is_labelled, self.adapter.find(labels)[1], labels)
            own = _Classes(x, rows, bias, places, self._first_class(rows), count, fused)
            parts = [parts[0]._replace(bias=hiding), own]
        if config.offset_logits and x.dtype != popxl.float32 and not config.rounds_head:
            # Subtracting the mean row removes the logits' common offset, and changes no loss.
            mean = self.group.close(ops.mean(weight.detach(), axis=0) / self.group.size).detach()
            parts = [part._replace(weight=part.weight - mean) for part in parts]
        return parts

    def _first_class(self, weight: Tensor) -> Tensor:
        return self.group.shard_index() * weight.shape[0]

    def _standardise(self, x: Tensor) -> Tuple[Tensor, Tensor]:
        """Return `x` scaled for `HeadScheme`'s weights, and the offset to add to its logits."""
        x = _cast(x, popxl.float32)
        offset = ops.sum(x * self.parameter(MEANS, x.dtype), axis=1, keepdims=True)
        return pad_to_groups(x * self.parameter(SPREADS, x.dtype), x.shape[1]), offset


class ScoringHead(Head):
    """With labels, returns two rows: each token's loss, and 1 if its label has the top logit."""

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        parts = [kernels.head_scores(*part) for part in self._parts(x, labels)]
        losses, (top, choice) = self._joint_losses(parts, labels), parts[0][2:]
        # Of equal logits the first wins, as in greedy decoding.
        if self.adapter is not None:
            own_top, own = parts[1][2], self.adapter.ids(parts[1][3])
            is_earlier = ops.logical_and(ops.equal(own_top, top), ops.greater(choice, own))
            choice = ops.where(is_earlier, own, ops.where(ops.greater(own_top, top), own, choice))
            top = _larger(top, own_top)
        is_top = ops.equal(top, self.group.largest(top))
        beyond = popxl.constant(self.config.vocab_size)
        first = -self.group.largest(-ops.where(is_top, choice, beyond))
        hits = ops.cast(ops.equal(first, labels), popxl.float32)
        return ops.concat([losses, hits]).reshape((2, -1))


def _larger(a: Tensor, b: Tensor) -> Tensor:
    return ops.where(ops.greater(a, b), a, b)


def _cast(t: Tensor, dtype: popxl.dtype) -> Tensor:
    return t if t.dtype == dtype else ops.cast(t, dtype)
