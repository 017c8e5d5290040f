"""The base of every split layer."""

from typing import Dict, Iterator

import numpy as np
import popxl
import popxl_addons as addons
import torch

from .group import Group, Replicas
from .parameter import Parameter


class TPModule(addons.Module):
    """Declares its parameters when it is made, so that they are known without a graph."""

    def __init__(self, replica_grouping: Replicas) -> None:
        super().__init__()
        self.group = Group(replica_grouping)
        self._declared: Dict[str, Parameter] = {}
        self._initialises = True

    def declare(self, name: str, parameter: Parameter) -> None:
        self._declared[name] = parameter

    def parameters(self) -> Dict[str, Parameter]:
        """Its own and its children's, by the dotted names that their variables have."""
        found = {
            f"{prefix}.{name}": parameter
            for prefix, child in self._children().items()
            for name, parameter in child.parameters().items()
        }
        return {**found, **self._declared}

    def skip_initialisation(self) -> None:
        """Draw no initial values, and take no memory for them, since weights will be loaded."""
        self._initialises = False
        for child in self._children().values():
            child.skip_initialisation()

    def parameter(self, name: str, dtype: popxl.dtype) -> popxl.Tensor:
        """This replica's shard of a declared parameter, as an input of the current graph."""
        declared = self._declared[name]
        # A variable's group is the replicas that hold the same shard: those that do not talk.
        holders = self.group.grouping.transpose() if declared.split else None
        shards = self._initial_shards(declared, dtype)
        return self.add_variable_input(name, shards, dtype, replica_grouping=holders)

    def _children(self) -> Dict[str, "TPModule"]:
        return {name: child for name, child in vars(self).items() if isinstance(child, TPModule)}

    def _initial_shards(self, declared: Parameter, dtype: popxl.dtype) -> Iterator[np.ndarray]:
        while not self._initialises:
            yield np.broadcast_to(dtype.as_numpy()(0), declared.shard_shape)
        while True:
            whole = torch.from_numpy(declared.init(declared.shape).astype(dtype.as_numpy()))
            yield from (declared.shard(whole, index).numpy() for index in range(declared.shards))
