"""Basic layers. None that is exported here communicates between replicas."""

from popxl_addons.layers.conv import Conv2D
from popxl_addons.layers.embedding import Embedding
from popxl_addons.layers.layer_norm import LayerNorm
from popxl_addons.layers.linear import Linear

__all__ = ["Conv2D", "Embedding", "LayerNorm", "Linear"]
