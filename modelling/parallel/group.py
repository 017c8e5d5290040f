"""The replicas that share out a layer, and what they say to each other."""

from typing import Union

import numpy as np
import popxl
from popxl import Tensor, ops
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)

#: The replicas that communicate, or how many consecutive ones do, which needs no Ir yet.
Replicas = Union[popxl.ReplicaGrouping, int]


class Group:
    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas
        self.size = replicas if isinstance(replicas, int) else replicas.group_size

    @property
    def grouping(self) -> popxl.ReplicaGrouping:
        if not isinstance(self._replicas, int):
            return self._replicas
        ir = popxl.gir()
        if ir.replication_factor % self.size:
            raise ValueError(
                f"A layer split {self.size} ways needs a multiple of {self.size} replicas, "
                f"but the Ir has {ir.replication_factor}."
            )
        return ir.replica_grouping(stride=1, group_size=self.size)

    def shard_index(self) -> Tensor:
        """This replica's position in the group, as an int32 scalar."""
        if self.size == 1:
            return popxl.constant(0)
        positions = popxl.constant(np.arange(self.size))
        return ops.collectives.replicated_slice(positions, group=self.grouping)

    def open(self, x: Tensor) -> Tensor:
        """Begin a split region, on a tensor that is equal on every shard."""
        if self.size == 1:
            return x
        return replicated_all_reduce_identical_inputs(x, group=self.grouping)

    def close(self, partial: Tensor) -> Tensor:
        """End a split region. The sum is equal on every shard."""
        if self.size == 1:
            return partial
        return replicated_all_reduce_identical_grad_inputs(partial, group=self.grouping)

    def largest(self, t: Tensor) -> Tensor:
        """The elementwise maximum over the group, through which no gradient flows."""
        if self.size == 1:
            return t.detach()
        return ops.collectives.replicated_all_reduce(t.detach(), "max", self.grouping)

    def gather(self, columns: Tensor) -> Tensor:
        """Join the shards' last axes."""
        if self.size == 1:
            return columns
        return ops.collectives.replicated_all_gather(columns, columns.rank - 1, self.grouping)
