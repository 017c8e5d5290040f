"""Tensor-parallel language models as PopXL modules."""

# ruff: noqa: E402  # popxl can be imported only after the activation

import popxl_torch

popxl_torch.activate()

from .config import Dropout, Execution, ModelConfig
from .layers.attention import GPTJSelfAttentionTP
from .layers.block import GPTJDecoderBlockTP
from .layers.embeddings import GPTJEmbeddingsTP
from .layers.feed_forward import GPTJFeedForwardTP
from .model import GPTJLMHeadModelTP, GPTJModelTP, checkpoint_shapes

GPTJConfig = ModelConfig

__all__ = [
    "Dropout",
    "Execution",
    "GPTJConfig",
    "GPTJDecoderBlockTP",
    "GPTJEmbeddingsTP",
    "GPTJFeedForwardTP",
    "GPTJLMHeadModelTP",
    "GPTJModelTP",
    "GPTJSelfAttentionTP",
    "ModelConfig",
    "checkpoint_shapes",
]
