"""A program's replica groups: `dp` copies of the model, each on `tp` consecutive replicas."""

import popxl
from popxl import Tensor, ops
from popxl.streams import HostToDeviceStream

from modelling import ModelConfig
from modelling.parallel.group import Group


class Replicas:
    def __init__(self, config: ModelConfig) -> None:
        self.tp, self.dp = config.execution.tensor_parallel, config.execution.data_parallel
        self._shards = Group(self.tp)

    @property
    def count(self) -> int:
        return self.tp * self.dp

    @property
    def shards(self) -> popxl.ReplicaGrouping:
        """Groups of the replicas that make up one model."""
        return self._shards.grouping

    @property
    def copies(self) -> popxl.ReplicaGrouping:
        """Groups of the replicas that hold the same shard, and are given different data."""
        return self.shards.transpose()

    def receive(self, stream: HostToDeviceStream) -> Tensor:
        return self.mark_replicated(ops.host_load(stream))

    def mark_replicated(self, t: Tensor) -> Tensor:
        """All-reduce an input that the host gives to all shards alike, to prove it equal.

        The runtime then computes and holds only once whatever follows from it.
        """
        return self._shards.largest(t)

    def sum_over_copies(self, t: Tensor) -> Tensor:
        return ops.collectives.replicated_all_reduce(t, group=self.copies) if self.dp > 1 else t

    def gather_from_copies(self, t: Tensor) -> Tensor:
        return ops.collectives.replicated_all_gather(t, group=self.copies) if self.dp > 1 else t
