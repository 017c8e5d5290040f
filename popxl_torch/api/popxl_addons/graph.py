"""Graphs whose inputs are bound by name."""

from typing import Any, Dict, Iterable, Mapping, Optional, Tuple

import popxl
from popxl import ops
from popxl.ops.call import CallSiteInfo
from popxl.transforms.autodiff import GradGraphInfo, autodiff
from popxl_addons.named_tensors import NamedTensors

TensorMap = Mapping[popxl.Tensor, popxl.Tensor]
CalledGradInfo = Mapping[popxl.Graph, GradGraphInfo]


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
        return ops.call_with_info(self.graph, *targs, inputs_dict={**self.args, **(args or {})})


class GraphWithNamedArgs:
    """A graph and a tree that names some of its inputs."""

    def __init__(
        self,
        graph: popxl.Graph,
        args: Optional[NamedTensors] = None,
        grad_graph_info: Optional[GradGraphInfo] = None,
        from_module: Optional[popxl.Module] = None,
        aux: Any = None,
        called_graphs_grad_info: Optional[CalledGradInfo] = None,
    ) -> None:
        self.graph = graph
        self.args = NamedTensors() if args is None else args
        self.from_module = from_module
        self.aux = aux
        self.called_graphs_grad_info = dict(called_graphs_grad_info or {})
        self._grad_graph_info = grad_graph_info
        self._differentiated = False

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
        return BoundGraph(self.graph, None if args is None else self.args.to_mapping(args))

    def call(self, *targs: Any, args: Optional[TensorMap] = None) -> Tuple[popxl.Tensor, ...]:
        return self.bind().call(*targs, args=args)

    def call_with_info(self, *targs: Any, args: Optional[TensorMap] = None) -> CallSiteInfo:
        return self.bind().call_with_info(*targs, args=args)

    def autodiff(
        self,
        grads_provided: Optional[Iterable[popxl.Tensor]] = None,
        grads_required: Optional[Iterable[popxl.Tensor]] = None,
        called_graphs_grad_info: Optional[CalledGradInfo] = None,
        method: str = "auto",
        force: bool = False,
    ) -> "GraphWithNamedArgs":
        """The gradient graph. This graph gains the activations it needs as further outputs."""
        if method != "auto":
            raise NotImplementedError(f"Only method='auto' is supported, not {method!r}.")
        if self._differentiated and not force:
            raise RuntimeError(
                f"{self.graph.name} is already differentiated; pass force=True to do it again."
            )
        info = autodiff(
            self.graph,
            None if grads_provided is None else list(grads_provided),
            None if grads_required is None else list(grads_required),
            {**self.called_graphs_grad_info, **(called_graphs_grad_info or {})},
        )
        assert isinstance(info, GradGraphInfo)
        self._differentiated = True
        return self.from_grad_graph(info)


def _input_like(t: popxl.Tensor, name: Optional[str] = None, by_ref: bool = False) -> popxl.Tensor:
    """Append to the current graph an input of the same type as a tensor of any graph."""
    return popxl.graph_input(t.shape, t.dtype, name or t.name, by_ref, t.meta_shape)


def _forward_inputs(
    graph: popxl.Graph, inputs: Iterable[popxl.Tensor]
) -> Dict[popxl.Tensor, popxl.Tensor]:
    """Give the current graph an input for each of these inputs of a graph that it will call."""
    return {t: _input_like(t, by_ref=t in graph._by_ref_inputs) for t in inputs}
