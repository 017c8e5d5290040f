"""Linear layers split by columns or by rows. Weights are (in, out)."""

import popxl
from popxl import Tensor

from .group import Replicas
from .module import TPModule
from .parameter import Parameter, Split, xavier_normal


class ColumnParallelLinear(TPModule):
    """Takes an input that is equal on every shard, and gives each its own output features.

    The features are `sections` equal parts, each dealt out in whole `unit`s: for a fused query,
    key and value, three sections in units of a head.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        replica_grouping: Replicas,
        *,
        bias: bool = True,
        unit: int = 1,
        sections: int = 1,
    ) -> None:
        super().__init__(replica_grouping)
        self._has_bias = bias
        columns, elements = (Split(axis, self.group.size, unit, sections) for axis in (1, 0))
        self.declare("weight", Parameter((in_features, out_features), columns, xavier_normal))
        if bias:
            self.declare("bias", Parameter((out_features,), elements))

    def build(self, x: Tensor) -> Tensor:
        return self.local(self.group.open(x))

    def local(self, x: Tensor) -> Tensor:
        """The same, inside a split region that is already open."""
        weight = self.parameter("weight", x.dtype)
        if not self._has_bias:
            return x @ weight
        bias = self._bias(x.dtype)  # first, so that the product can add it before it rounds
        return x @ weight + bias

    def _bias(self, dtype: popxl.dtype) -> Tensor:
        return self.parameter("bias", dtype)


class RowParallelLinear(TPModule):
    """Takes each shard's own input features, and gives an output that is equal on every shard."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        replica_grouping: Replicas,
        *,
        bias: bool = True,
        unit: int = 1,
    ) -> None:
        super().__init__(replica_grouping)
        self._has_bias = bias
        rows = Split(0, self.group.size, unit)
        self.declare("weight", Parameter((in_features, out_features), rows, xavier_normal))
        if bias:
            self.declare("bias", Parameter((out_features,)))

    def build(self, x: Tensor) -> Tensor:
        y = self.group.close(self.local(x))
        return y + self.parameter("bias", x.dtype) if self._has_bias else y

    def local(self, x: Tensor) -> Tensor:
        """This shard's term of the sum, without the bias. The caller closes the region."""
        return x @ self.parameter("weight", x.dtype)
