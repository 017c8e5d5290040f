"""The feed-forward branch."""

import math
from typing import Optional

from popxl import Tensor, ops

from ..config import ACTIVATIONS, ModelConfig
from ..parallel.arguments import check_sizes
from ..parallel.linear import ColumnParallelLinear, RowParallelLinear
from ..quantization import GROUP
from .branches import Branch, merge, split_seed
from .layer import Layer
from .linears import configured, project


class GPTJFeedForwardTP(Layer):
    """Each shard holds some of the hidden units: columns of one matrix, and rows of the next."""

    scope = "blocks.#.feed_forward"
    resizable = True

    def __init__(self, config: ModelConfig, ff_size: Optional[int] = None) -> None:
        super().__init__(config)
        width, shards = config.hidden_size, self.group.size
        units = config.ff_size if ff_size is None else ff_size
        check_sizes(ff_size=units)
        whole = math.gcd(units, GROUP) if config.weight_bits else 1  # Shards get whole groups.
        intermediate = ColumnParallelLinear(width, units, shards, unit=whole)
        output = RowParallelLinear(units, width, shards, bias=False, unit=whole)
        self.intermediate = configured(config, "feed_forward.intermediate", intermediate)
        self.output = configured(config, "feed_forward.output", output)
        self.declare_on_stream("bias")

    def build(self, x: Tensor, seed: Optional[Tensor] = None) -> Tensor:
        inner_seed, output_seed = split_seed(seed, 2)
        return merge(self, [self.branch(self.enter(x), inner_seed)], output_seed)

    def branch(self, x: Tensor, seed: Optional[Tensor]) -> Branch:
        """The part that lies inside a split region."""
        first_seed, hidden_seed, last_seed = split_seed(seed, 3)
        hidden = ACTIVATIONS[self.config.activation](project(self.intermediate, x, first_seed))
        rate = self.config.dropout.activation
        if hidden_seed is not None and rate:
            hidden = ops.dropout(hidden, self.group.own_seed(hidden_seed), rate)
        return Branch(project(self.output, hidden, last_seed), self.parameter("bias", x.dtype))
