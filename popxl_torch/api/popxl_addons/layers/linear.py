"""A fully connected layer."""

from typing import Any, Optional

import popxl
from popxl.utils import to_numpy
from popxl_addons._initialisers import filled, truncated_normal
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict


class Linear(Module):
    """`x @ weight + bias`, where `out_features` is the width on one replica."""

    def __init__(
        self,
        out_features: int,
        bias: bool = True,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
    ) -> None:
        super().__init__()
        self.out_features = out_features
        self.bias = bias
        self.replica_grouping = replica_grouping

    def build(self, x: popxl.Tensor) -> popxl.Tensor:
        weight = truncated_normal((x.shape[-1], self.out_features))
        grouping = self.replica_grouping
        y = x @ self.add_variable_input("weight", weight, x.dtype, replica_grouping=grouping)
        if not self.bias:
            return y
        bias = filled((self.out_features,), 0)
        return y + self.add_variable_input("bias", bias, x.dtype, replica_grouping=grouping)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weights of a `torch.nn.Linear`, for unsharded variables."""
        weights = WeightsDict({variables.weight: to_numpy(nn_layer.weight.detach().T, dtype)})
        if nn_layer.bias is not None:
            weights[variables.bias] = to_numpy(nn_layer.bias.detach(), dtype)
        return weights
