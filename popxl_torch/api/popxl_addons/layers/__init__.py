"""Basic layers. None of them communicates between replicas."""

from popxl_addons.layers.embedding import Embedding
from popxl_addons.layers.layer_norm import LayerNorm
from popxl_addons.layers.linear import Linear

__all__ = ["Embedding", "LayerNorm", "Linear"]
