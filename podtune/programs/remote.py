"""A model's tensors in remote buffers, with one entry for each repeat of a stage."""

import itertools
from typing import Dict, Optional, Union

import numpy as np
import popxl
import popxl_addons as addons
from popxl_addons import NamedTensors, NamedVariableFactories
from popxl_addons.remote import NamedRemoteBuffers, load_remote, store_remote

from modelling.stages import Stage

_Entry = Union[int, popxl.Tensor]


class RemoteTensors:
    """One tensor for each parameter, such as the weights, their gradients or a moment."""

    def __init__(self, label: str, dtype: Optional[popxl.dtype] = None, on_host: bool = True):
        """They start as zeros, in the parameters' dtype unless another is given.

        Unless they are `on_host`, they have no variables, and start undefined.
        """
        self._label, self._dtype, self._on_host = label, dtype, on_host
        self._buffers: Dict[str, popxl.RemoteBuffer] = {}
        #: By the parameter's name in the whole model.
        self.variables: Dict[str, popxl.Variable] = {}

    def add(self, stage: Stage, factories: NamedVariableFactories) -> None:
        zeros = factories.map(self._zeros_like)
        buffers = addons.named_variable_buffers(zeros, stage.repeat, shard_over_dict=False)
        for name, buffer in buffers.to_dict().items():
            self._buffers[f"{stage.names[0]}.{name}"] = buffer
        for entry, prefix in enumerate(stage.names if self._on_host else ()):
            variables = zeros.init_remote(buffers, entry, f"{self._label}.{prefix}")
            self.variables.update({f"{prefix}.{k}": v for k, v in variables.to_dict().items()})

    def load(self, stage: Stage, entry: _Entry, tied: bool = True) -> NamedTensors:
        return load_remote(self._of(stage, tied), entry)

    def store(self, stage: Stage, entry: _Entry, tensors: NamedTensors, tied: bool = True) -> None:
        store_remote(self._of(stage, tied), tensors, entry)

    def _of(self, stage: Stage, tied: bool) -> NamedRemoteBuffers:
        """With `tied`, also the buffers that the stage uses and another owns."""
        owners = {name: f"{stage.names[0]}.{name}" for name in stage.parameters()}
        owners.update(stage.tied if tied else {})
        return NamedRemoteBuffers.from_dict({k: self._buffers[v] for k, v in owners.items()})

    def _zeros_like(self, factory: addons.VariableFactory) -> addons.VariableFactory:
        dtype = self._dtype or factory.dtype
        zeros = itertools.repeat(np.broadcast_to(dtype.as_numpy()(0), factory.shape))
        return addons.VariableFactory(
            zeros, dtype, factory.name, replica_grouping=factory.replica_grouping
        )
