"""LayerNorm and RMSNorm. They are not split: every shard has all of their weights."""

import functools
from typing import Optional

import numpy as np
from popxl import Tensor, ops

from .. import kernels
from ..config import ModelConfig
from ..parallel.parameter import InitMethod
from .layer import Layer


def norm_init(config: ModelConfig) -> InitMethod:
    return functools.partial(np.full, fill_value=1.0 - config.norm_offset)


def rms_norm(config: ModelConfig, x: Tensor, weight: Tensor) -> Tensor:
    return kernels.rms_norm(x, weight, config.norm_eps, config.norm_offset, config.execution.fused)


class Norm(Layer):
    scope = "norm"

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.declare_unsplit("weight", norm_init(config))
        if not config.rms_norm:
            self.declare_unsplit("bias")

    def build(self, x: Tensor) -> Tensor:
        weight = self.parameter("weight", x.dtype)
        if self.config.rms_norm:
            return rms_norm(self.config, x, weight)
        return ops.layer_norm(x, weight, self.parameter("bias", x.dtype), self.config.norm_eps)


class NormWithDropout(Norm):
    """A final norm, after which the embeddings' dropout is applied again."""

    def build(  # type: ignore[override]
        self, x: Tensor, positions: Tensor, seed: Optional[Tensor] = None
    ) -> Tensor:
        return self.dropout(super().build(x), positions.nelms, seed, self.config.dropout.embedding)
