"""The linears of a block, which may be quantised, or adapted by LoRA."""

from dataclasses import replace
from typing import Callable, Optional, Tuple, Union

import numpy as np
import popxl
from popxl import Tensor, ops

from ..config import ModelConfig
from ..lora import ADAPTER, LoRA
from ..parallel.linear import ColumnParallelLinear, RowParallelLinear
from ..parallel.module import TPModule
from ..parallel.parameter import Parameter
from .quantized import QuantizedLinear

Linear = Union[ColumnParallelLinear, RowParallelLinear, QuantizedLinear]


def configured(
    config: ModelConfig,
    name: str,
    linear: Linear,
    adjust_bias: Optional[Callable[[Tensor], Tensor]] = None,
) -> Linear:
    """The linear as the config wants it. `name` is its name within a block."""
    if config.weight_bits:
        return QuantizedLinear(config, linear.parameters(), adjust_bias)
    weight = config.family.stored(f"blocks.0.{name}.weight")
    chosen = config.lora.chosen(weight) if config.lora else []
    if config.lora and chosen:
        selection = np.eye(len(weight.names))[chosen]
        setattr(linear, ADAPTER, _Adapter(config.lora, linear.parameters()["weight"], selection))
    return linear


def project(linear: Linear, x: Tensor, seed: Optional[Tensor]) -> Tensor:
    """This shard's part of the product, and of its adapter's, inside an open split region.

    Unlike `local`, it spends nothing on masking padding: attention and every activation keep 0.
    """
    adapter, y = vars(linear).get(ADAPTER), linear._product(x)
    return y if adapter is None else y + adapter(x, seed)


def _bounded_by_fan_in(shape: Tuple[int, ...]) -> np.ndarray:
    return np.random.uniform(-1, 1, shape) / np.sqrt(shape[0])


class _Adapter(TPModule):
    """Adds no collective to the forward pass: the matrix on the weight's split side is split alike.

    Where a checkpoint keeps the weight as several tensors, such as query, key and value, each has a
    pair of its own. `selection` has a row for each pair, with a 1 at its tensor.
    """

    def __init__(self, lora: LoRA, weight: Parameter, selection: np.ndarray) -> None:
        assert weight.split
        super().__init__(weight.split.shards)
        self._lora, self._selection, self._by_rows = lora, selection, weight.split.axis == 0
        (inputs, outputs), (pairs, tensors) = weight.shape, selection.shape
        split = replace(weight.split, sections=weight.split.sections // tensors * pairs)
        down, up = (split, None) if self._by_rows else (None, split)
        shapes = (inputs, pairs * lora.rank), (lora.rank, pairs * outputs // tensors)
        # Each shard gives the unsplit matrix only one term of its gradient.
        self.declare("down", Parameter(shapes[0], down, _bounded_by_fan_in, summed=not down))
        self.declare("up", Parameter(shapes[1], up, summed=not up))

    def build(self, x: Tensor, seed: Optional[Tensor]) -> Tensor:
        lora, (pairs, tensors) = self._lora, self._selection.shape
        down, up = self.parameter("down", x.dtype), self.parameter("up", x.dtype)
        if seed is not None and lora.dropout:
            x = ops.dropout(x, self.group.own_seed(seed) if self._by_rows else seed, lora.dropout)
        # One block matrix lets one product serve all the pairs.
        blocks = up.reshape((lora.rank, pairs, 1, -1)).transpose((1, 0, 2, 3))
        scales = self._selection.reshape((pairs, 1, tensors, 1)) * lora.alpha / lora.rank
        spread = (blocks * popxl.constant(scales, x.dtype)).reshape((pairs * lora.rank, -1))
        return (x @ down) @ spread
