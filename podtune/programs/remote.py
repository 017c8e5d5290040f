"""A model's tensors in remote buffers, with one entry for each repeat of a stage."""

import itertools
import math
from contextlib import contextmanager
from typing import Any, Dict, Iterator, Mapping, Optional, Union

import numpy as np
import popxl
import popxl_addons as addons
from popxl import ops
from popxl.tensor import Variable
from popxl_addons import NamedTensors, NamedVariableFactories
from popxl_addons.named_replica_grouping import is_cross_ild
from popxl_addons.remote import NamedRemoteBuffers, load_remote, store_remote
from popxl_addons.rts import gather_replica_sharded_tensor, reduce_replica_sharded_tensor

from modelling.parallel.group import Group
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
        for owner in stage.owners():
            self._add(owner, factories)

    def _add(self, stage: Stage, factories: NamedVariableFactories) -> None:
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

    def load(self, stage: Stage, entry: _Entry) -> NamedTensors:
        """Load this replica's slices of the tensors that the stage owns and trains."""
        return load_remote(self._buffers_of(stage, tied=False), entry)

    def store(self, stage: Stage, entry: _Entry, parts: NamedTensors) -> None:
        store_remote(self._buffers_of(stage, tied=False), parts, entry)

    def copies(self, stage: Stage, name: str) -> int:
        """Count the replicas that hold each element of one of the stage's tensors."""
        owner = _owners(stage, tied=True)[name]
        return 1 if self._buffers[owner].meta_shape else self._holders[owner].group_size

    def gather(self, stage: Stage, entry: _Entry) -> NamedTensors:
        """Load every tensor that the stage uses, and all-gather those that are sliced."""
        gathered = {}
        for name, owner in sorted(_owners(stage, tied=True, frozen=True).items()):
            part = ops.remote_load(self._buffers[owner], _entry(stage, name, entry), name)
            gathered[name] = gather_replica_sharded_tensor(part, replica_group=self._holders[owner])
        return NamedTensors.from_dict(gathered)

    @contextmanager
    def adding(
        self, stage: Stage, entry: _Entry, over: popxl.ReplicaGrouping
    ) -> Iterator[NamedTensors]:
        """Yield unsliced tensors to add to, then sum them across `over` into the buffers."""
        buffers, owners = self._buffers_of(stage, tied=True), _owners(stage, tied=True)
        # With nothing to sum or to slice, the terms go straight into what is stored.
        direct = {n for n in owners if over.group_size == 1 and not buffers[n].meta_shape}
        terms = {
            name: ops.remote_load(buffer, _entry(stage, name, entry))
            if name in direct
            else ops.init(buffer.meta_shape or buffer.tensor_shape, buffer.tensor_dtype)
            for name, buffer in buffers.to_dict().items()
        }
        yield NamedTensors.from_dict(terms)
        for name, total in terms.items():
            place = _entry(stage, name, entry)
            if name not in direct:
                part = (
                    reduce_replica_sharded_tensor(total, "add", over, self._holders[owners[name]])
                    if buffers[name].meta_shape
                    else ops.collectives.replicated_all_reduce(total, group=over)
                )
                total = ops.var_updates.accumulate_(ops.remote_load(buffers[name], place), part)
            ops.remote_store(buffers[name], place, total)

    def from_first_copy(self, stage: Stage, parts: NamedTensors) -> NamedTensors:
        """Give all the holders of each unsliced tensor the values that the first of them has."""
        shared = parts.to_dict()
        for name, owner in _owners(stage, tied=False).items():
            if self.copies(stage, name) > 1:
                shared[name] = Group(self._holders[owner]).broadcast(parts[name])
        return NamedTensors.from_dict(shared)

    def _buffers_of(self, stage: Stage, tied: bool) -> NamedRemoteBuffers:
        owners = _owners(stage, tied)
        return NamedRemoteBuffers.from_dict({k: self._buffers[v] for k, v in owners.items()})

    def _slices(self, stage: Stage, name: str, factory: addons.VariableFactory) -> int:
        holders = factory.replica_grouping
        if not self._sliced or math.prod(factory.shape) % holders.group_size:
            return 1
        if stage.layer.config.execution.fused:
            # Only an IPU is so short of memory that joining frozen weights at each use pays.
            return holders.group_size if stage.trains(name) else 1
        # Slices cannot span IPU-Link domains.
        return 1 if is_cross_ild(holders) else holders.group_size

    def _zeros_like(self, factory: addons.VariableFactory) -> addons.VariableFactory:
        dtype = self._dtype or factory.dtype
        zeros = itertools.repeat(np.broadcast_to(np.zeros((), dtype.as_numpy()), factory.shape))
        return addons.VariableFactory(
            zeros, dtype, factory.name, replica_grouping=factory.replica_grouping
        )


def _entry(stage: Stage, name: str, repeat: _Entry) -> _Entry:
    return 0 if name in stage.shared else repeat


def _owners(stage: Stage, tied: bool, frozen: bool = False) -> Mapping[str, str]:
    """Map a stage's names for its parameters to the model's, in the stage's first repeat."""
    owners = {name: f"{stage.names[0]}.{name}" for name in stage.parameters()}
    owners.update(stage.tied if tied else {})
    return {name: owner for name, owner in owners.items() if frozen or stage.trains(name)}
