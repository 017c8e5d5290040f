"""Layer normalisation, which every shard computes whole."""

import numpy as np
from popxl import Tensor, ops

from ..config import ModelConfig
from ..parallel.parameter import Parameter
from .layer import Layer


class Norm(Layer):
    scope = "norm"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.declare("weight", Parameter((config.hidden_size,), init=np.ones))
        self.declare("bias", Parameter((config.hidden_size,)))

    def build(self, x: Tensor) -> Tensor:
        weight, bias = self.unsplit("weight", x.dtype), self.unsplit("bias", x.dtype)
        return ops.layer_norm(x, weight, bias, self.config.norm_eps)
