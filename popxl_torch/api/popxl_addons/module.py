"""Layers that declare their variables while they build their graph."""

import copy
import functools
from typing import Any, Callable, Dict, Iterable, Iterator, Optional, Tuple, Union

import popxl
from popxl.transforms.autodiff import GradGraphInfo, _among
from popxl_addons._written_gradient import connect, trace_build_grad
from popxl_addons.dot_tree import Key
from popxl_addons.graph import GraphWithNamedArgs, TensorMap, _uses_build_grad
from popxl_addons.graph_cache import GraphCache, _tensor_arguments
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.utils import null_context, overrides
from popxl_addons.variable_factory import (
    DataSource,
    NamedVariableFactories,
    VariableFactory,
    add_replica_sharded_variable_input,
    add_variable_input,
)

from popxl_torch.engine.ir.notices import warn

_Selector = Callable[[GraphWithNamedArgs], Iterable[popxl.Tensor]]


class NameScopeMeta(type):
    """Makes `build` run inside the name scope that the module's parent gave it."""

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        owner = next(base for base in cls.__mro__ if "build" in vars(base))
        if owner is not cls and isinstance(owner, NameScopeMeta):
            return  # wrapped already, unlike a plain mixin's
        build: Any = vars(owner)["build"]

        # `wraps` keeps the signature, from which create_graph reads names and TensorByRef.
        @functools.wraps(build)
        def scoped(self: "Module", *args: Any, **kwargs: Any) -> Any:
            if type(self).build is not scoped:  # reached through super()
                return build(self, *args, **kwargs)
            self._check_inlining()
            with popxl.name_scope(self._name_scope) if self._name_scope else null_context():
                return build(self, *args, **kwargs)

        cls.build = scoped


class Module(popxl.Module, metaclass=NameScopeMeta):
    """Subclasses implement `build`. Modules assigned to attributes become named children."""

    # A module without variables may be inlined even if it skips the constructor.
    _name_scope: Optional[str] = None
    _grad_inlining_error, _is_outlined = "error", False

    def __init__(self, cache: bool = False, grad_inlining_error: str = "error") -> None:
        self._grad_inlining_error = grad_inlining_error
        self._variable_factories = NamedVariableFactories()
        self._named_inputs = NamedTensors()
        self._graph_cache = GraphCache() if cache else None
        self._traces: Dict[popxl.Graph, Tuple[NamedVariableFactories, GraphWithNamedArgs]] = {}

    @functools.cached_property
    def aux(self) -> Dict[str, Any]:
        """What `build` saves for `build_grad`, by name."""
        return {}

    @functools.cached_property
    def var_grad(self) -> Dict[str, popxl.Tensor]:
        """Where `build_grad` puts each variable's gradient, under the variable's dotted key."""
        return {}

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

    @classmethod
    def from_variable_factories(cls, inputs: NamedVariableFactories) -> "Module":
        """A container with an input of the current graph for each factory, as its attributes."""
        module = Module()
        for key, entry in zip(inputs.keys(), inputs.values()):
            if isinstance(entry, VariableFactory):
                setattr(module, key, module.add_variable_factory(entry, key))
            else:
                setattr(module, key, cls.from_variable_factories(entry))
        return module

    def create_graph(
        self, *args: Any, **kwargs: Any
    ) -> Tuple[NamedVariableFactories, GraphWithNamedArgs]:
        """Trace `build`. The factories and the graph's named inputs have the same keys."""
        self._require_initialised()
        tracer = self._graph_cache or popxl.gir()
        self._is_outlined = True
        try:
            graph = tracer.create_graph(self, *args, **kwargs)
            factories, inputs = self._variable_factories.copy(), self._named_inputs.copy()
        finally:
            self._is_outlined = False
            self._variable_factories._drop_leaves()
            self._named_inputs._drop_leaves()
        callees = (core.handle for core in graph._core.reachable() if core is not graph._core)
        written = {g: g._written_gradient for g in callees if g and g._written_gradient}
        traced = GraphWithNamedArgs(graph, inputs, None, self, self._saved_in(graph), written)
        if self._graph_cache is not None:
            factories, traced = self._traces.setdefault(graph, (factories, traced))
        wrapper = copy.copy(traced)
        wrapper.args = traced.args.copy()
        return factories.copy(), wrapper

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
        grads_provided: Optional[_Selector] = None,
        grads_required: Optional[_Selector] = None,
    ) -> Callable[..., Tuple[popxl.Tensor, ...]]:
        """A function that calls `module` as a graph of its own, and adopts its variables.

        If the module has a `build_grad`, autodiff of any module around the call uses it, and what
        the module saves follows its results. `grads_provided` and `grads_required` choose that
        gradient's tensors, given the module's `GraphWithNamedArgs`. Any other module is
        differentiated with its caller, for whichever gradients the caller needs.
        """
        is_written = _uses_build_grad(module, autodiff)

        def call(*args: Any, **kwargs: Any) -> Tuple[popxl.Tensor, ...]:
            factories, graph = module.create_graph(*args, **kwargs)
            if is_written:
                provided = grads_provided(graph) if grads_provided else None
                required = grads_required(graph) if grads_required else None
                gradient = module.create_grad_graph(graph, provided, required)
                graph.graph._written_gradient = gradient.grad_graph_info
            key = type(module).__name__ if name is None else name
            inputs = self.add_variable_inputs(key, factories)
            return graph.bind(inputs).call(*_tensor_arguments(module, *args, **kwargs))

        return call

    @property
    def implements_grad_graph(self) -> bool:
        return overrides(type(self), Module, "build_grad")

    def build_grad(self, *args: Any, **kwargs: Any) -> Any:
        """Override this to write the module's gradient, from what `build` saved in `aux`.

        It takes a gradient for each provided output. It returns those of the required inputs, in
        order, except that it puts the variables' in `var_grad`.
        """
        raise NotImplementedError(f"{type(self).__name__} has no build_grad.")

    def create_grad_graph(
        self,
        fwd_graph: GraphWithNamedArgs,
        grads_provided: Optional[Iterable[popxl.Tensor]] = None,
        grads_required: Optional[Iterable[popxl.Tensor]] = None,
    ) -> GraphWithNamedArgs:
        """Trace `build_grad`, by default from all that `build` returned to all inputs.

        The forward graph gains the tensors in `aux` as further outputs.
        """
        graph = fwd_graph.graph
        if grads_provided is None:
            grads_provided = graph.outputs[: fwd_graph._returned]
        provided = _among(graph.outputs, grads_provided, f"an output of {graph.name}")
        required = _among(graph.inputs, grads_required, f"an input of {graph.name}")
        info = trace_build_grad(
            self, fwd_graph, [v.handle for v in provided], [v.handle for v in required]
        )
        return GraphWithNamedArgs.from_grad_graph(info)

    def _saved_in(self, graph: popxl.Graph) -> Dict[str, Any]:
        """`aux` without the tensors of earlier graphs. A subclass may use the name otherwise."""
        aux = self.aux if isinstance(self.aux, dict) else {}
        return {k: v for k, v in aux.items() if v in graph or not isinstance(v, popxl.Tensor)}

    def _require_initialised(self) -> None:
        if "_variable_factories" not in vars(self):
            raise AttributeError(f"{type(self).__name__} must call super().__init__() first.")

    def _check_inlining(self) -> None:
        """An inlined module's `build_grad` would be passed over without a word."""
        if not self.implements_grad_graph or self._is_outlined:
            return
        message = (
            f"{type(self).__name__} is called inline, so autodiff would pass over its build_grad. "
            "Call it with self.call_module(module)(...)."
        )
        if self._grad_inlining_error == "error":
            raise NotImplementedError(message)
        if self._grad_inlining_error == "warn":
            warn(message)

    def _record(self, key: Key, factories: Any, inputs: Any, overwrite: bool = False) -> None:
        self._require_initialised()
        first = str(key).partition(".")[0]
        if first in self._variable_factories and not overwrite:
            raise ValueError(
                f"{first!r} already exists in {type(self).__name__}. Assign each attribute once, "
                "and make a new module for each use of one that has variables, and for each "
                "create_graph of one that calls add_variable_inputs. To share weights, call one "
                "graph twice with the same bound inputs."
            )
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


def create_grad_graph_info(
    ir: popxl.Ir,
    fwd_graph: popxl.Graph,
    grad_graph: popxl.Graph,
    grad_input_to_fwd_output: TensorMap,
    grad_output_to_fwd_input: TensorMap,
    fwd_tensors: Union[TensorMap, Iterable[popxl.Tensor]],
) -> GradGraphInfo:
    """Describe a written gradient graph, so that it can stand in for the result of autodiff.

    `fwd_tensors` are the forward values that its other inputs take, in order or by input. Those
    that are internal to the forward graph become further outputs of it.
    """
    if fwd_graph.ir is not ir or grad_graph.ir is not ir:
        raise ValueError(f"{fwd_graph.name} and {grad_graph.name} must both belong to {ir!r}.")
    pairs = grad_input_to_fwd_output, grad_output_to_fwd_input
    return connect(fwd_graph, grad_graph, *pairs, fwd_tensors)
