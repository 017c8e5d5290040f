"""Layer normalisation of features that are split over replicas."""

import popxl
from popxl_addons._initialisers import filled
from popxl_addons.module import Module
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed


class LayerNormDistributed(Module):
    """Normalises each row of `(tokens, features)` over the features of all members of a group."""

    def __init__(self, replica_grouping: popxl.ReplicaGrouping) -> None:
        super().__init__()
        self.replica_grouping = replica_grouping

    def build(self, x: popxl.Tensor, eps: float = 1e-5) -> popxl.Tensor:
        holders = self.replica_grouping.transpose()  # the replicas that have the same features
        ones, zeros = filled(x.shape[-1:], 1), filled(x.shape[-1:], 0)
        weight = self.add_variable_input("weight", ones, x.dtype, replica_grouping=holders)
        bias = self.add_variable_input("bias", zeros, x.dtype, replica_grouping=holders)
        return layer_norm_distributed(x, weight, bias, eps, self.replica_grouping)
