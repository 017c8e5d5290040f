"""A decoder block."""

from typing import List, Optional

from popxl import Tensor, TensorByRef

from ..config import ModelConfig
from .attention import Context, GPTJSelfAttentionTP
from .branches import merge, split_seed
from .feed_forward import GPTJFeedForwardTP
from .layer import Layer
from .norm import Norm


class GPTJDecoderBlockTP(Layer):
    """Attention and feed-forward: side by side with one all-reduce, or in turn with two."""

    scope = "blocks.#"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.norm = Norm(config)
        self.attention = GPTJSelfAttentionTP(config)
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
        # Optional would hide from PopXL that these come by reference.
        cache: List[TensorByRef] = None,  # type: ignore[assignment]  # noqa: RUF013
    ) -> Tensor:
        """`Context` describes the arguments. Without a seed there is no dropout."""
        attention_seed, first_seed, second_seed = split_seed(seed, 3)
        context = Context(positions, segments, window, scale, cache)
        normed = self.group.open(self.norm(x))
        attended = self.attention.branch(normed, context, attention_seed)
        if self.config.parallel_block:
            if not self.config.shared_norm:
                normed = self.group.open(self.second_norm(x))
            return x + merge(self, [attended, self.feed_forward.branch(normed)], first_seed)
        x = x + merge(self, [attended], first_seed)
        return x + self.feed_forward(self.second_norm(x), second_seed)
