"""A model's tensors in remote buffers, with one entry for each repeat of a stage."""

import itertools
import math
from typing import Any, Dict, Mapping, Optional, Union

import numpy as np
import popxl
import popxl_addons as addons
from popxl import ops
from popxl.tensor import Variable
from popxl_addons import NamedTensors, NamedVariableFactories
from popxl_addons.remote import NamedRemoteBuffers, load_remote, store_remote
from popxl_addons.rts import gather_replica_sharded_tensor, reduce_replica_sharded_tensor

from modelling.stages import Stage

_Entry = Union[int, popxl.Tensor]


class RemoteTensors:
    """One tensor for each parameter, such as the weights, their gradients or a moment."""

    def __init__(
        self,
        label: str,
        dtype: Optional[popxl.dtype] = None,
        *,
        on_host: bool = True,
        sliced: bool = False,
        frozen_too: bool = False,
    ) -> None:
        """They start as zeros, in the parameters' dtype unless another is given.

        Unless they are `on_host`, they have no variables, and start undefined. If `sliced`, the
        replicas that would hold equal copies each hold a flat slice, where the size divides.
        Parameters that are not trained have a tensor only with `frozen_too`.
        """
        self._label, self._dtype, self._on_host, self._sliced = label, dtype, on_host, sliced
        self._frozen_too = frozen_too
        # These three are keyed by the parameter's name in the whole model.
        self._buffers: Dict[str, popxl.RemoteBuffer] = {}
        self._holders: Dict[str, popxl.ReplicaGrouping] = {}
        self.variables: Dict[str, Variable] = {}

    def add(self, stage: Stage, factories: NamedVariableFactories) -> None:
        owners = _owners(stage, tied=False, frozen=self._frozen_too)
        if not owners:
            return
        zeros = {name: self._zeros_like(factories[name]) for name in owners}
        slices = {name: self._slices(stage, name, factory) for name, factory in zeros.items()}
        tree = NamedVariableFactories.from_dict(zeros)
        buffers = addons.named_variable_buffers(tree, stage.repeat, slices)
        for name, owner in owners.items():
            self._buffers[owner], self._holders[owner] = buffers[name], zeros[name].replica_grouping
        for entry, prefix in enumerate(stage.names if self._on_host else ()):
            variables: Any = tree.init_remote(buffers, entry, f"{self._label}.{prefix}")
            self.variables.update({f"{prefix}.{k}": v for k, v in variables.to_dict().items()})

    def load(self, stage: Stage, entry: _Entry, tied: bool = False) -> NamedTensors:
        """This replica's part of what the stage trains: its own, and with `tied` also others'."""
        return load_remote(self._buffers_of(stage, tied), entry)

    def store(self, stage: Stage, entry: _Entry, parts: NamedTensors, tied: bool = False) -> None:
        store_remote(self._buffers_of(stage, tied), parts, entry)

    def copies(self, stage: Stage, name: str) -> int:
        """How many replicas hold each element of one of the stage's tensors."""
        owner = _owners(stage, tied=True)[name]
        return 1 if self._buffers[owner].meta_shape else self._holders[owner].group_size

    def gather(self, stage: Stage, entry: _Entry) -> NamedTensors:
        """All that the stage uses, with slices joined."""
        parts = load_remote(self._buffers_of(stage, tied=True, frozen=True), entry)
        return NamedTensors.from_dict(
            {
                name: gather_replica_sharded_tensor(parts[name], replica_group=self._holders[owner])
                for name, owner in _owners(stage, tied=True, frozen=True).items()
            }
        )

    def zeros(self, stage: Stage) -> NamedTensors:
        """Fresh tensors like the trained ones that `gather` gives."""
        return NamedTensors.from_dict(
            {
                name: ops.init(buffer.meta_shape or buffer.tensor_shape, buffer.tensor_dtype)
                for name, buffer in self._buffers_of(stage, tied=True).to_dict().items()
            }
        )

    def add_sum(
        self, stage: Stage, entry: _Entry, terms: NamedTensors, over: popxl.ReplicaGrouping
    ) -> None:
        """Add the sum of some replicas' unsliced `terms` to what is stored."""
        totals = self.load(stage, entry, tied=True)
        for name, owner in _owners(stage, tied=True).items():
            part = reduce_replica_sharded_tensor(terms[name], "add", over, self._holders[owner])
            ops.var_updates.accumulate_(totals[name], part)
        self.store(stage, entry, totals, tied=True)

    def _buffers_of(self, stage: Stage, tied: bool, frozen: bool = False) -> NamedRemoteBuffers:
        owners = _owners(stage, tied, frozen)
        return NamedRemoteBuffers.from_dict({k: self._buffers[v] for k, v in owners.items()})

    def _slices(self, stage: Stage, name: str, factory: addons.VariableFactory) -> int:
        # Only an IPU is so short of memory that joining frozen weights at each use pays.
        pays = stage.trains(name) or not stage.layer.config.execution.fused
        holders = factory.replica_grouping.group_size
        return holders if self._sliced and pays and math.prod(factory.shape) % holders == 0 else 1

    def _zeros_like(self, factory: addons.VariableFactory) -> addons.VariableFactory:
        dtype = self._dtype or factory.dtype
        zeros = itertools.repeat(np.broadcast_to(dtype.as_numpy()(0), factory.shape))
        return addons.VariableFactory(
            zeros, dtype, factory.name, replica_grouping=factory.replica_grouping
        )


def _owners(stage: Stage, tied: bool, frozen: bool = False) -> Mapping[str, str]:
    """From a stage's names for its parameters to the model's, in the stage's first repeat."""
    owners = {name: f"{stage.names[0]}.{name}" for name in stage.parameters()}
    owners.update(stage.tied if tied else {})
    return {name: owner for name, owner in owners.items() if frozen or stage.trains(name)}
