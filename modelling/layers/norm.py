"""Layer normalisation. It is not split: every shard has all of its weights."""

import numpy as np
from popxl import Tensor, ops

from ..config import ModelConfig
from .layer import Layer


class Norm(Layer):
    scope = "norm"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.declare_unsplit("weight", np.ones)
        self.declare_unsplit("bias")

    def build(self, x: Tensor) -> Tensor:
        weight, bias = self.parameter("weight", x.dtype), self.parameter("bias", x.dtype)
        return ops.layer_norm(x, weight, bias, self.config.norm_eps)
