"""Layer normalisation."""

from typing import Any

import popxl
from popxl import ops
from popxl.utils import to_numpy
from popxl_addons._initialisers import filled
from popxl_addons.module import Module
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import WeightsDict


class LayerNorm(Module):
    """Normalises each row of a `(tokens, hidden)` input, with the same weights on all replicas."""

    def build(self, x: popxl.Tensor, eps: float = 1e-05) -> popxl.Tensor:
        if x.rank != 2:
            raise ValueError(f"LayerNorm takes a (tokens, hidden) input, not shape {x.shape}.")
        weight = self.add_variable_input("weight", filled(x.shape[1:], 1), x.dtype)
        bias = self.add_variable_input("bias", filled(x.shape[1:], 0), x.dtype)
        return ops.layer_norm(x, weight, bias, eps)

    @staticmethod
    def torch_mapping(
        variables: NamedTensors, nn_layer: Any, dtype: popxl.dtype = popxl.float32
    ) -> WeightsDict:
        """The weights of a `torch.nn.LayerNorm`, flattened if it spans several axes."""
        return WeightsDict(
            {
                variables.weight: to_numpy(nn_layer.weight.detach().flatten(), dtype),
                variables.bias: to_numpy(nn_layer.bias.detach().flatten(), dtype),
            }
        )
