"""Tensor-parallel language models as PopXL modules."""

# ruff: noqa: E402  # popxl can be imported only after the activation

import popxl_torch

popxl_torch.activate()

from .config import Dropout, Encoder, Execution, ModelConfig
from .layers.embeddings import GPTJEmbeddingsTP
from .lora import LoRA
from .model import EncoderDecoderModelTP, GPTJLMHeadModelTP, GPTJModelTP
from .tensors import adapter_shapes, checkpoint_shapes, initial_tensors, trained_shapes
from .transformer import EncoderBlockTP, GPTJDecoderBlockTP, GPTJFeedForwardTP, GPTJSelfAttentionTP

GPTJConfig = ModelConfig

__all__ = [
    "Dropout",
    "Encoder",
    "EncoderBlockTP",
    "EncoderDecoderModelTP",
    "Execution",
    "GPTJConfig",
    "GPTJDecoderBlockTP",
    "GPTJEmbeddingsTP",
    "GPTJFeedForwardTP",
    "GPTJLMHeadModelTP",
    "GPTJModelTP",
    "GPTJSelfAttentionTP",
    "LoRA",
    "ModelConfig",
    "adapter_shapes",
    "checkpoint_shapes",
    "initial_tensors",
    "trained_shapes",
]
