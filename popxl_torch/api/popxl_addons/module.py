"""Layers that declare their variables while they build their graph."""

import functools
from typing import Any, Callable, Dict, Iterable, Iterator, Optional, Tuple

import popxl
from popxl_addons.dot_tree import Key
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.graph_cache import GraphCache, _tensor_arguments
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import (
    DataSource,
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

_NO_BUILD_GRAD = "Hand-written gradients (build_grad) are not supported; use autodiff."


class Module(popxl.Module):
    """Subclasses implement `build`. Modules assigned to attributes become named children."""

    def __init__(self, cache: bool = False, grad_inlining_error: str = "error") -> None:
        # Refusing build_grad outright leaves grad_inlining_error nothing to report.
        if self.implements_grad_graph:
            raise NotImplementedError(f"{type(self).__name__}: {_NO_BUILD_GRAD}")
        self._variable_factories = NamedVariableFactories()
        self._named_inputs = NamedTensors()
        self._name_scope: Optional[str] = None
        self._graph_cache = GraphCache() if cache else None
        self._cached_trees: Dict[popxl.Graph, Tuple[NamedVariableFactories, NamedTensors]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "build" in vars(cls):
            cls.build = _in_name_scope(cls.build)  # type: ignore[method-assign]

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Module):
            self._record(name, value._variable_factories, value._named_inputs)
            value.set_name_scope(name)
        super().__setattr__(name, value)

    def set_name_scope(self, name: str) -> None:
        self._name_scope = name

    def get(self, key: Key) -> Any:
        """The child with this name or number."""
        return getattr(self, str(key))

    @classmethod
    def from_list(cls, sub_modules: Iterable["Module"]) -> "_ModuleList":
        """A container whose children are named 0, 1, ..."""
        return _ModuleList(sub_modules)

    def create_graph(
        self, *args: Any, **kwargs: Any
    ) -> Tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """Trace `build`. The factories and the graph's named inputs have the same keys."""
        tracer = self._graph_cache or popxl.gir()
        try:
            graph = tracer.create_graph(self, *args, **kwargs)
            factories, inputs = self._variable_factories.copy(), self._named_inputs.copy()
        finally:
            self._variable_factories._drop_leaves()
            self._named_inputs._drop_leaves()
        if self._graph_cache is not None:
            factories, inputs = self._cached_trees.setdefault(graph, (factories, inputs))
        return factories.copy(), GraphWithNamedArgs(graph, inputs.copy(), from_module=self)

    def add_variable_factory(
        self, variable_f: VariableFactory, name: Optional[str] = None
    ) -> popxl.Tensor:
        """Append an input for an existing factory, by default under the factory's name."""
        key = name or variable_f.name
        if key is None:
            raise ValueError("The factory has no name, so pass one.")
        tensor = variable_f.create_input()
        self._record(key, variable_f, tensor)
        return tensor

    def add_variable_input(
        self,
        name: str,
        data_iter: DataSource,
        dtype: Optional[popxl.dtype] = None,
        by_ref: bool = False,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
        overwrite: bool = False,
    ) -> popxl.Tensor:
        """Append an input to the current graph, and record how to make its variable."""
        tensor, factory = add_variable_input(name, data_iter, dtype, by_ref, replica_grouping)
        self._record(name, factory, tensor, overwrite)
        return tensor

    def add_replica_sharded_variable_input(
        self,
        name: str,
        data_iter: DataSource,
        dtype: Optional[popxl.dtype] = None,
        by_ref: bool = False,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
        shard_over: Optional[int] = None,
    ) -> popxl.Tensor:
        """Like `add_variable_input`, but the input is this replica's flat shard."""
        tensor, factory = add_replica_sharded_variable_input(
            name, data_iter, dtype, by_ref, replica_grouping, shard_over
        )
        self._record(name, factory, tensor)
        return tensor

    def add_variable_inputs(
        self, name: Key, variable_f: NamedVariableFactories, overwrite: bool = False
    ) -> NamedTensors:
        """Adopt another graph's variables under `name`, and return the new inputs to bind it to."""
        inputs = NamedTensors()
        for key, factory in variable_f.to_dict().items():
            prefix = f"{name}.{key}".rpartition(".")[0]
            inputs.insert(key, factory.create_input(prefix), overwrite=True)
        self._record(name, variable_f.copy(), inputs.copy(), overwrite)
        return inputs

    def call_module(
        self,
        module: "Module",
        name: Optional[Key] = None,
        autodiff: str = "auto",
        grads_provided: Optional[Iterable[popxl.Tensor]] = None,
        grads_required: Optional[Iterable[popxl.Tensor]] = None,
    ) -> Callable[..., Tuple[popxl.Tensor, ...]]:
        """A function that calls `module` as a graph of its own, and adopts its variables."""
        if autodiff != "auto" or grads_provided is not None or grads_required is not None:
            raise NotImplementedError(
                "call_module takes no gradient options; differentiate the calling graph instead."
            )

        def call(*args: Any, **kwargs: Any) -> Tuple[popxl.Tensor, ...]:
            factories, graph = module.create_graph(*args, **kwargs)
            key = type(module).__name__ if name is None else name
            inputs = self.add_variable_inputs(key, factories)
            return graph.bind(inputs).call(*_tensor_arguments(module, *args, **kwargs))

        return call

    @property
    def implements_grad_graph(self) -> bool:
        return type(self).build_grad is not Module.build_grad

    def build_grad(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(_NO_BUILD_GRAD)

    def create_grad_graph(
        self,
        fwd_graph: GraphWithNamedArgs,
        grads_provided: Optional[Iterable[popxl.Tensor]] = None,
        grads_required: Optional[Iterable[popxl.Tensor]] = None,
    ) -> Any:
        raise NotImplementedError(_NO_BUILD_GRAD)

    def _record(self, key: Key, factories: Any, inputs: Any, overwrite: bool = False) -> None:
        if "_variable_factories" not in vars(self):
            raise AttributeError(f"{type(self).__name__} must call super().__init__() first.")
        self._variable_factories.insert(key, factories, overwrite)
        self._named_inputs.insert(key, inputs, overwrite)


class _ModuleList(Module):
    def __init__(self, modules: Iterable[Module]) -> None:
        super().__init__()
        self._modules = list(modules)
        for index, module in enumerate(self._modules):
            setattr(self, str(index), module)

    def __getitem__(self, index: Key) -> Module:
        return self._modules[int(index)]

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules)


def _in_name_scope(build: Callable[..., Any]) -> Callable[..., Any]:
    # `wraps` keeps the signature, from which create_graph reads names and TensorByRef.
    @functools.wraps(build)
    def scoped(self: Module, *args: Any, **kwargs: Any) -> Any:
        reached_through_super = type(self).build is not scoped
        if self._name_scope is None or reached_through_super:
            return build(self, *args, **kwargs)
        with popxl.name_scope(self._name_scope):
            return build(self, *args, **kwargs)

    return scoped
