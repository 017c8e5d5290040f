"""Graphs whose inputs are bound by name."""

import itertools
from typing import TYPE_CHECKING, Any, Dict, Iterable, Mapping, Optional, Sequence, Tuple

import popxl
from popxl import ops
from popxl._listing import own_listing
from popxl.ops.call import CallSiteInfo
from popxl.transforms.autodiff import GradGraphInfo, autodiff
from popxl_addons._binding_checks import require_gathered, warn_if_permuted
from popxl_addons._graph_surgery import clone
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.patterns import _simplify

if TYPE_CHECKING:
    from popxl_addons.module import Module

TensorMap = Mapping[popxl.Tensor, popxl.Tensor]
CalledGradInfo = Mapping[popxl.Graph, GradGraphInfo]

_METHODS = ("auto", "autodiff", "build_grad")


class BoundGraph:
    """A graph with some of its inputs already paired with the caller's tensors."""

    def __init__(self, graph: popxl.Graph, args: Optional[TensorMap] = None) -> None:
        self.graph = graph
        self.args: Dict[popxl.Tensor, popxl.Tensor] = dict(args or {})

    def bind(self, args: TensorMap) -> "BoundGraph":
        """A new binding with more inputs paired."""
        return BoundGraph(self.graph, {**self.args, **args})

    def call(self, *targs: Any, args: Optional[TensorMap] = None) -> Tuple[popxl.Tensor, ...]:
        return tuple(self.call_with_info(*targs, args=args).outputs)

    def call_with_info(self, *targs: Any, args: Optional[TensorMap] = None) -> CallSiteInfo:
        """Call with `targs` as the leading inputs; `args` takes precedence over the binding."""
        named = {**self.args, **(args or {})}
        require_gathered({**_leading(self.graph, targs), **named})
        return ops.call_with_info(self.graph, *targs, inputs_dict=named)

    def subgraph_io_map(
        self,
        *targs: Any,
        args: Optional[TensorMap] = None,
        outs: Optional[Sequence[popxl.Tensor]] = None,
    ) -> Dict[popxl.Tensor, Any]:
        """What such a call would give each of the graph's inputs, and `outs` by its outputs."""
        given = {**dict(zip(self.graph.inputs, targs)), **self.args, **(args or {})}
        return {**dict(zip(self.graph.outputs, outs or ())), **given}


class GraphWithNamedArgs:
    """A graph and a tree that names some of its inputs."""

    def __init__(
        self,
        graph: popxl.Graph,
        args: Optional[NamedTensors] = None,
        grad_graph_info: Optional[GradGraphInfo] = None,
        from_module: Optional["Module"] = None,
        aux: Optional[Mapping[str, Any]] = None,
        called_graphs_grad_info: Optional[CalledGradInfo] = None,
    ) -> None:
        self.graph = graph
        self.args = NamedTensors() if args is None else args
        self.from_module = from_module
        self.aux = aux
        self.called_graphs_grad_info = dict(called_graphs_grad_info or {})
        self._grad_graph_info = grad_graph_info
        self._differentiated = False
        self._returned = len(graph.outputs)  # the outputs that are not just saved for a gradient

    @classmethod
    def from_grad_graph(
        cls, grad_graph_info: GradGraphInfo, args: Optional[NamedTensors] = None
    ) -> "GraphWithNamedArgs":
        return cls(grad_graph_info.graph, args, grad_graph_info)

    @property
    def grad_graph_info(self) -> GradGraphInfo:
        if self._grad_graph_info is None:
            raise AttributeError(f"{self.graph.name} has no grad_graph_info: it is no gradient.")
        return self._grad_graph_info

    @grad_graph_info.setter
    def grad_graph_info(self, info: GradGraphInfo) -> None:
        self._grad_graph_info = info

    def bind(self, args: Optional[NamedTensors] = None) -> BoundGraph:
        """Pair inputs with the tensors of the same name. Names on one side only are ignored."""
        if args is None:
            return BoundGraph(self.graph)
        warn_if_permuted(args.to_dict())
        return BoundGraph(self.graph, self.args.to_mapping(args))

    def call(self, *targs: Any, args: Optional[TensorMap] = None) -> Tuple[popxl.Tensor, ...]:
        return self.call_with_info(*targs, args=args).outputs

    def call_with_info(self, *targs: Any, args: Optional[TensorMap] = None) -> CallSiteInfo:
        given = _leading(self.graph, targs)
        warn_if_permuted({key: given.get(t) for key, t in self.args.to_dict().items()})
        return self.bind().call_with_info(*targs, args=args)

    def autodiff(
        self,
        grads_provided: Optional[Iterable[popxl.Tensor]] = None,
        grads_required: Optional[Iterable[popxl.Tensor]] = None,
        called_graphs_grad_info: Optional[CalledGradInfo] = None,
        method: str = "auto",
        force: bool = False,
    ) -> "GraphWithNamedArgs":
        """The gradient graph. This graph gains the activations it needs as further outputs.

        The method "auto" uses the module's `build_grad` if it has one, and otherwise "autodiff".
        """
        is_written = _uses_build_grad(self.from_module, method)
        if self._differentiated and not force:
            raise RuntimeError(
                f"{self.graph.name} is already differentiated; pass force=True to do it again."
            )
        if not is_written:
            gradient = self._differentiate(grads_provided, grads_required, called_graphs_grad_info)
        elif self.from_module is None:
            raise ValueError(f"No module made {self.graph.name}, so it has no build_grad.")
        else:
            gradient = self.from_module.create_grad_graph(self, grads_provided, grads_required)
        self._differentiated = True
        return gradient

    def copy(self) -> "GraphWithNamedArgs":
        """A wrapper of a new graph with the same ops. The graphs that it calls stay shared."""
        graph, twins = clone(self.graph)
        aux = self.aux and {
            key: twins[t] if isinstance(t, popxl.Tensor) else t for key, t in self.aux.items()
        }
        info = self._grad_graph_info
        if info is not None:
            connections = info.expected_inputs, info.expected_outputs
            info = type(info)(graph, info.forward_graph, *connections)
        copy = GraphWithNamedArgs(
            graph, self.args.remap(twins), info, self.from_module, aux, self.called_graphs_grad_info
        )
        copy._returned = self._returned
        return copy

    def print_schedule(self) -> str:
        """The graph as text, with a line for each op in the order in which they run here."""
        return own_listing(self.graph)

    def _differentiate(
        self,
        provided: Optional[Iterable[popxl.Tensor]],
        required: Optional[Iterable[popxl.Tensor]],
        called: Optional[CalledGradInfo],
    ) -> "GraphWithNamedArgs":
        supplied = {**self.called_graphs_grad_info, **(called or {})}
        infos = autodiff(self.graph, provided, required, supplied, return_all_grad_graphs=True)
        _simplify(info.graph._core for info in infos.values())
        return self.from_grad_graph(infos[self.graph])


def _uses_build_grad(module: Optional[popxl.Module], method: str) -> bool:
    if method not in _METHODS:
        raise ValueError(f"The way to differentiate is one of {_METHODS}, not {method!r}.")
    has_one = getattr(module, "implements_grad_graph", False)
    return method == "build_grad" or (method == "auto" and has_one)


def _leading(graph: popxl.Graph, targs: Iterable[Any]) -> Dict[popxl.Tensor, Any]:
    """Positional arguments by input, as far as the first that may stand for several."""
    single = itertools.takewhile(lambda a: isinstance(a, (popxl.Tensor, int, float)), targs)
    return dict(zip(graph.inputs, single))


def _input_like(t: popxl.Tensor, name: Optional[str] = None, by_ref: bool = False) -> popxl.Tensor:
    """Append to the current graph an input of the same type as a tensor of any graph."""
    return popxl.graph_input(t.shape, t.dtype, name or t.name, by_ref, t.meta_shape)


def _forward_inputs(
    graph: popxl.Graph, inputs: Iterable[popxl.Tensor]
) -> Dict[popxl.Tensor, popxl.Tensor]:
    """Give the current graph an input for each of these inputs of a graph that it will call."""
    return {t: _input_like(t, by_ref=t in graph._by_ref_inputs) for t in inputs}
