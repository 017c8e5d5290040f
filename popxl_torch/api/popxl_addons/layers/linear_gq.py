"""A fully connected layer with four-bit weights."""

from typing import Any, Optional, Sequence

import popxl
from popxl import ops
from popxl.utils import to_numpy
from popxl_addons._initialisers import filled
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.ops.group_quantize_decompress.group_quantize_decompress import (
    _group_count,
    group_quantize_compress_numpy,
    group_quantize_decompress,
)
from popxl_addons.utils import WeightsDict

__all__ = ["LinearGQ", "group_quantize_compress_numpy"]


class LinearGQ(Module):
    """Like `Linear`, with its `(in, out)` weight cut into groups along the axis `dim`."""

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
        group_size: int = 0,
        dim: int = -1,
    ) -> None:
        super().__init__()
        self.out_features, self.bias, self.replica_grouping = out_features, bias, replica_grouping
        self.group_size, self.dim = group_size, dim

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        def zeros(name: str, shape: Sequence[int], dtype: popxl.dtype = x.dtype) -> popxl.Tensor:
            grouping = self.replica_grouping
            return self.add_variable_input(name, filled(shape, 0), dtype, replica_grouping=grouping)

        sizes = (x.shape[-1], self.out_features)
        rows, length = sizes if self.dim % 2 else sizes[::-1]
        groups = (rows, _group_count(length, self.group_size))
        weight = group_quantize_decompress(
            zeros("weight_compressed", (*groups, self.group_size // 4), popxl.uint16),
            zeros("weight_decompression_scale", (*groups, 1)),
            zeros("weight_decompression_bias", (*groups, 1)),
            self.dim,
        )
        y = x @ ops.cast(weight, x.dtype)
        return y + zeros("bias", (self.out_features,)) if self.bias else y

    @staticmethod
    def torch_mapping(
        variables: NamedTensors,
        nn_layer: Any,
        dtype: popxl.dtype = popxl.float32,
        group_size: int = 64,
        dim: int = -1,
    ) -> WeightsDict:
        """The quantised weights of a `torch.nn.Linear`, for unsharded variables."""
        weight = to_numpy(nn_layer.weight.detach().T, dtype)
        packed, scale, bias = group_quantize_compress_numpy(weight, group_size, dim)
        weights = WeightsDict({variables.weight_compressed: packed})
        weights[variables.weight_decompression_scale] = to_numpy(scale, dtype)
        weights[variables.weight_decompression_bias] = to_numpy(bias, dtype)
        if nn_layer.bias is not None:
            weights[variables.bias] = to_numpy(nn_layer.bias.detach(), dtype)
        return weights
