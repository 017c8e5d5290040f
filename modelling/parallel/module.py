"""The base of every split layer."""

import inspect
from typing import Any, Dict, Iterator, Mapping, Optional, Tuple, Type, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import popxl
import popxl_addons as addons
import torch
from popxl import ops

from .group import Group, Replicas
from .parameter import Parameter
from .transfer import State, Transfer, modules_of, ties_of

_Layer = TypeVar("_Layer", bound="TPModule")
#: For each variable factory, the layers whose `create_graph` gave it, by its name there.
_FACTORY_OWNERS: "WeakKeyDictionary[Any, Dict[str, TPModule]]" = WeakKeyDictionary()


class TPModule(addons.Module):
    """A layer that knows how its parameters are split, and so how to import and export them.

    A subclass either makes split layers in `__init__`, or names the parts of a PyTorch module in
    `splits` and is made by `import_module`. Any other part is copied to every replica.
    """

    #: Dotted names or patterns, each with `Columns`, `Rows`, `Vocabulary`, `Summed` or a subclass.
    splits: Mapping[str, Any] = {}
    #: The PyTorch module that `import_module` made this from, whose settings `build` may read.
    original: Any = None
    #: Set by `importing`, which builds subclasses of this class and so cannot be imported here.
    _importer: Any

    def __init__(self, replica_grouping: Replicas) -> None:
        super().__init__()
        self.group = Group(replica_grouping)
        self._declared: Dict[str, Parameter] = {}
        self._ties: Dict[str, Tuple[TPModule, str]] = {}
        self._inputs: Dict[str, Tuple[popxl.Graph, popxl.Tensor]] = {}
        self._adopted: Dict[str, TPModule] = {}
        self._summed_over = self.group
        self._initialises = True

    @classmethod
    def import_module(
        cls: Type[_Layer], module: Any, replica_grouping: Replicas, **options: Any
    ) -> _Layer:
        """Split a PyTorch module. The result's variables start with that module's weights.

        `sequence_parallel`, `fuse_sequence_parallel` and `dtype` apply to every part that takes
        them. Other options go to `__init__`.
        """
        return TPModule._importer(cls, module, replica_grouping, options)

    def create_graph(
        self, *args: Any, **kwargs: Any
    ) -> Tuple[addons.NamedVariableFactories, addons.GraphWithNamedArgs]:
        ties_of(self)  # an owner outside this layer would leave an input without a variable
        factories, graph = super().create_graph(*args, **kwargs)
        for name, factory in factories.to_dict().items():
            _FACTORY_OWNERS.setdefault(factory, {})[name] = self
        return factories, graph

    def add_variable_inputs(
        self, name: Any, variable_f: addons.NamedVariableFactories, overwrite: bool = False
    ) -> addons.NamedTensors:
        """Adopt a graph's variables, and treat the split layer that made them as a child."""
        for own, factory in variable_f.to_dict().items():
            if own in _FACTORY_OWNERS.get(factory, ()):
                self._adopted[str(name)] = _FACTORY_OWNERS[factory][own]
        return super().add_variable_inputs(name, variable_f, overwrite)

    def import_weights(
        self, variables: addons.NamedTensors, module: State
    ) -> Dict[popxl.Tensor, np.ndarray]:
        """Return arrays for `Session.write_variables_data`, from a module or state dictionary."""
        return self._transfer().host_arrays(variables, module)

    def import_shard(self, module: State, index: int) -> Dict[str, torch.Tensor]:
        """Return one replica's shard of each declared parameter, as a view where possible."""
        if not 0 <= index < self.group.size:
            raise ValueError(f"A layer split {self.group.size} ways has no shard {index}.")
        return self._transfer().shard(module, index)

    def export_weights(
        self, variables: addons.NamedTensors, data: Mapping[popxl.Tensor, np.ndarray]
    ) -> Dict[str, torch.Tensor]:
        """Return a state dictionary, from `session.get_tensors_data(variables.tensors)`."""
        return self._transfer().state_dict(variables, data)

    def declare(self, name: str, parameter: Parameter) -> None:
        """Declare a parameter. Call this in `__init__`, so that it is known without a graph."""
        split, shape = parameter.split, parameter.shape
        if split and split.shards != self.group.size:
            raise ValueError(
                f"{name} is split {split.shards} ways, but its layer {self.group.size}. "
                "Give Split the layer's group.size."
            )
        if split and not -len(shape) <= split.axis < len(shape):
            raise ValueError(f"{name}, of shape {shape}, has no axis {split.axis}.")
        if split and sum(split.sizes(shape[split.axis])) != shape[split.axis]:
            raise ValueError(
                f"Axis {split.axis} of {name}, of shape {shape}, does not make the sections "
                f"{split.sections}."
            )
        self._declared[name] = parameter

    def tie(self, name: str, owner: "TPModule", owners_name: str = "weight") -> None:
        """Use another layer's parameter in place of one's own, as a head does an embedding's."""
        own, other = self._declared[name], owner._declared[owners_name]
        if own.describe() != other.describe():
            raise ValueError(
                f"Tied parameters must be split alike, but {name} is {own.describe()} and the "
                f"{owners_name} of {type(owner).__name__} is {other.describe()}."
            )
        self._ties[name] = owner, owners_name

    def parameters(self) -> Dict[str, Parameter]:
        """Return this layer's and its children's parameters, by their variables' dotted names."""
        return {
            prefix + name: parameter
            for prefix, module in modules_of(self)
            if isinstance(module, TPModule)
            for name, parameter in module._declared.items()
            if name not in module._ties
        }

    def skip_initialisation(self) -> None:
        """Draw no initial values, and take no memory for them, since weights will be loaded."""
        for _, module in modules_of(self):
            if isinstance(module, TPModule):
                module._initialises = False

    def parameter(self, name: str, dtype: popxl.dtype) -> popxl.Tensor:
        """Return this replica's shard of a declared parameter, as an input of the current graph."""
        if name not in self._declared:
            raise ValueError(
                f"{type(self).__name__} has no parameter {name}, only {list(self._declared)}."
            )
        shard = self._input(name, dtype)
        shard = shard if shard.dtype == dtype else ops.cast(shard, dtype)
        return self._summed_over.open(shard) if self._declared[name].summed else shard

    @classmethod
    def _shaped_like(cls: Type[_Layer], module: Any, replicas: Replicas, **options: Any) -> _Layer:
        """Make a layer of `module`'s sizes. `import_module` then adds the parts that it lacks."""
        if "replica_grouping" in inspect.signature(cls.__init__).parameters:
            return cls(replica_grouping=replicas, **options)
        return cls(replicas, **options)

    def _transfer(self) -> Any:
        return Transfer(self)

    def _input(self, name: str, dtype: popxl.dtype) -> popxl.Tensor:
        """Return the parameter's input to the current graph, adding it on first use."""
        declared = self._declared[name]
        if name in self._ties:
            owner, owners_name = self._ties[name]
            shard = owner._input(owners_name, dtype)
            flipped = declared.transposed != owner._declared[owners_name].transposed
            return shard.T if flipped else shard
        made: Optional[Tuple[popxl.Graph, popxl.Tensor]] = self._inputs.get(name)
        if made is None or made[0] is not popxl.gcg():
            # A variable is grouped by the replicas that hold the same shard, one from each group.
            holders = self.group.grouping.transpose() if declared.split else None
            shards = _initial_shards(declared, dtype, self._initialises)
            shard = self.add_variable_input(name, shards, dtype, replica_grouping=holders)
            made = self._inputs[name] = popxl.gcg(), shard
        return made[1]


def _initial_shards(declared: Parameter, dtype: popxl.dtype, draws: bool) -> Iterator[np.ndarray]:
    while not draws:
        yield np.broadcast_to(np.zeros((), dtype.as_numpy()), declared.shard_shape)
    while True:
        whole = torch.from_numpy(declared.init(declared.shape).astype(dtype.as_numpy()))
        yield from (declared.shard(whole, index).numpy() for index in range(declared.shards))
