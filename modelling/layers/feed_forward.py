"""The feed-forward branch."""

from typing import Optional

from popxl import Tensor

from ..config import ACTIVATIONS, ModelConfig
from ..parallel.linear import ColumnParallelLinear, RowParallelLinear
from ..parallel.parameter import Parameter
from .branches import Branch, merge
from .layer import Layer


class GPTJFeedForwardTP(Layer):
    """Each shard holds some of the hidden units: columns of one matrix, and rows of the next."""

    scope = "blocks.#.feed_forward"
    resizable = True

    def __init__(self, config: ModelConfig, ff_size: Optional[int] = None) -> None:
        super().__init__(config)
        width, units = config.hidden_size, ff_size or config.ff_size
        self.intermediate = ColumnParallelLinear(width, units, self.group.size)
        self.output = RowParallelLinear(units, width, self.group.size, bias=False)
        self.declare("bias", Parameter((width,)))

    def build(self, x: Tensor, seed: Optional[Tensor] = None) -> Tensor:
        return merge(self, [self.branch(self.group.open(x))], seed)

    def branch(self, x: Tensor) -> Branch:
        """The part that lies inside a split region."""
        hidden = ACTIVATIONS[self.config.activation](self.intermediate.local(x))
        return Branch(self.output.local(hidden), self.parameter("bias", x.dtype))
