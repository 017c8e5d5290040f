"""From the residual stream to logits, or straight to losses."""

from typing import Optional, Tuple

import popxl
from popxl import Tensor, ops

from .. import kernels
from ..config import ModelConfig
from ..parallel.embedding import vocabulary_table
from ..parallel.loss import losses_from_statistics
from ..parallel.parameter import Parameter, Split
from .layer import Layer


class Head(Layer):
    """Each shard scores its own part of the vocabulary."""

    scope = "head"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        shards = self.group.size
        self.declare("weight", vocabulary_table(config.vocab_size, config.hidden_size, shards))
        if config.head_bias:
            self.declare("bias", Parameter((config.vocab_size,), Split(0, shards)))

    def build(self, x: Tensor, labels: Optional[Tensor] = None) -> Tensor:
        """All the logits, gathered and without padding, or with `labels` each token's loss."""
        x = self.group.open(x)
        return (
            self._logits(x)
            if labels is None
            else self._losses(x, _as(labels, popxl.int32).flatten())
        )

    def _logits(self, x: Tensor) -> Tensor:
        config = self.config
        # Decoding can pack only a weight that is held in the type that it is multiplied in.
        weight, bias = self._weights(config.dtype if config.tied_head else config.logits_dtype)
        x, weight = (_as(t, config.logits_dtype) for t in (x, weight))
        logits = kernels.head_logits(x, weight, None if bias is None else _as(bias, x.dtype))
        return self.group.gather(logits)[:, : config.vocab_size]

    def _losses(self, x: Tensor, labels: Tensor) -> Tensor:
        config = self.config
        weight, bias = self._weights(x.dtype)
        if config.offset_logits and x.dtype != popxl.float32:
            weight = self._centred(weight)
        first_class = self.group.shard_index() * weight.shape[0]
        statistics = kernels.head_statistics(
            x, weight, bias, labels, first_class, config.vocab_size, config.execution.fused
        )
        return losses_from_statistics(*statistics, labels, self.group)

    def _weights(self, dtype: popxl.dtype) -> Tuple[Tensor, Optional[Tensor]]:
        weight = self.parameter("weight", dtype)
        return weight, self.parameter("bias", dtype) if self.config.head_bias else None

    def _centred(self, weight: Tensor) -> Tensor:
        """Less the mean row. That takes the offset from the logits, and changes no loss."""
        own_mean = ops.mean(weight.detach(), axis=0)
        return weight - self.group.close(own_mean / self.group.size).detach()


def _as(t: Tensor, dtype: popxl.dtype) -> Tensor:
    return t if t.dtype == dtype else ops.cast(t, dtype)
