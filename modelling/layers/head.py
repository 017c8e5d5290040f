"""From the residual stream to logits, or straight to losses."""

from typing import Optional

from popxl import Tensor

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
        config, x = self.config, self.group.open(x)
        weight = self.parameter("weight", x.dtype)
        bias = self.parameter("bias", x.dtype) if config.head_bias else None
        if labels is None:
            return self.group.gather(kernels.head_logits(x, weight, bias))[:, : config.vocab_size]
        labels, first_class = labels.flatten(), self.group.shard_index() * weight.shape[0]
        statistics = kernels.head_statistics(
            x, weight, bias, labels, first_class, config.vocab_size, config.execution.fused
        )
        return losses_from_statistics(*statistics, labels, self.group)
