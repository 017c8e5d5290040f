"""A convolution over images."""

from typing import Any, Optional, Sequence, Union

import popxl
from popxl import ops
from popxl.utils import to_numpy
from popxl_addons._initialisers import filled, truncated_normal
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict


class Conv2D(Module):
    """Convolves `(batch, channels, height, width)`, and adds a bias to each channel.

    `paddings` is top, left, bottom and right, or one of the pad types of `ops.conv`.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: Union[int, Sequence[int]],
        strides: Sequence[int] = (1, 1),
        paddings: Union[Sequence[int], str] = (0, 0, 0, 0),
        dilations: Sequence[int] = (1, 1),
        groups: int = 1,
        bias: bool = True,
        available_memory_proportions: Optional[Sequence[float]] = None,
        partials_types: Optional[Sequence[str]] = None,
        enable_conv_dithering: Optional[Sequence[int]] = None,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
    ) -> None:
        super().__init__()
        self.out_channels = out_channels
        self.kernel_size = kernel_size if isinstance(kernel_size, Sequence) else (kernel_size,) * 2
        self.strides = strides
        self.paddings = paddings
        self.dilations = dilations
        self.groups = groups
        self.bias = bias
        self.replica_grouping = replica_grouping
        self._hints = available_memory_proportions, partials_types, enable_conv_dithering

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        if x.rank != 4:
            raise ValueError(f"Conv2D takes (batch, channels, height, width), not shape {x.shape}.")
        grouping, paddings = self.replica_grouping, self.paddings
        kernels = truncated_normal(
            (self.out_channels, x.shape[1] // self.groups, *self.kernel_size)
        )
        weight = self.add_variable_input("weight", kernels, x.dtype, replica_grouping=grouping)
        pads, kind = (None, paddings) if isinstance(paddings, str) else (paddings, "not_set")
        y = ops.conv(x, weight, self.strides, pads, self.dilations, self.groups, kind, *self._hints)
        if not self.bias:
            return y
        bias = filled((1, self.out_channels, 1, 1), 0)
        return y + self.add_variable_input("bias", bias, x.dtype, replica_grouping=grouping)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weights of a `torch.nn.Conv2d`, for unsharded variables."""
        weights = WeightsDict({variables.weight: to_numpy(nn_layer.weight.detach(), dtype)})
        if nn_layer.bias is not None:
            weights[variables.bias] = to_numpy(nn_layer.bias.detach().reshape(1, -1, 1, 1), dtype)
        return weights
