"""Gradient graphs, and how their inputs and outputs connect to the forward graph."""

import enum
from dataclasses import dataclass
from typing import Any, Dict, Iterable, List, Mapping, Optional, Sequence, Tuple

from popxl_torch.engine.autodiff.gradients import Derivative, differentiate
from popxl_torch.engine.ir.graph import Value

from ..graph import Graph
from ..ops.call import CallSiteInfo
from ..tensor import Tensor


class ExpectedConnectionType(enum.Enum):
    Fwd = "Fwd"
    FwdGrad = "FwdGrad"


_VALUE, _GRADIENT = ExpectedConnectionType


@dataclass(frozen=True)
class ExpectedConnection:
    """A forward tensor, and whether its value or its gradient is meant."""

    _connection_type: ExpectedConnectionType
    _fwd_tensor: Tensor

    @property
    def connection_type(self) -> ExpectedConnectionType:
        return self._connection_type

    @property
    def fwd_tensor(self) -> Tensor:
        return self._fwd_tensor


class GradGraphInfo:
    """The connections run parallel to the gradient graph's leading inputs, and to its outputs."""

    def __init__(
        self,
        graph: Graph,
        forward_graph: Graph,
        expected_inputs: Iterable[ExpectedConnection],
        expected_outputs: Iterable[ExpectedConnection],
    ) -> None:
        self._graph, self._forward_graph = graph, forward_graph
        self._expected_inputs = tuple(expected_inputs)
        self._expected_outputs = tuple(expected_outputs)

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def forward_graph(self) -> Graph:
        return self._forward_graph

    @property
    def expected_inputs(self) -> Tuple[ExpectedConnection, ...]:
        return self._expected_inputs

    @property
    def expected_outputs(self) -> Tuple[ExpectedConnection, ...]:
        return self._expected_outputs

    @property
    def inputs(self) -> Tuple[Tensor, ...]:
        return tuple(connection.fwd_tensor for connection in self.expected_inputs)

    @property
    def outputs(self) -> Tuple[Tensor, ...]:
        return tuple(connection.fwd_tensor for connection in self.expected_outputs)

    def inputs_dict(self, fwd_call_info: CallSiteInfo) -> Dict[Tensor, Tensor]:
        """What a forward call saved, by the gradient graph's input that needs it."""
        _require_call_of(self.forward_graph, fwd_call_info)
        return {
            tensor: fwd_call_info.graph_to_parent(connection.fwd_tensor)
            for tensor, connection in zip(self.graph.inputs, self.expected_inputs)
            if connection.connection_type is _VALUE
        }

    def fwd_graph_ins_to_grad_parent_outs(
        self, grad_call_info: CallSiteInfo
    ) -> Dict[Tensor, Tensor]:
        _require_call_of(self.graph, grad_call_info)
        return dict(zip(self.outputs, grad_call_info.outputs))

    def fwd_parent_ins_to_grad_parent_outs(
        self, fwd_call_info: CallSiteInfo, grad_call_info: CallSiteInfo
    ) -> Dict[Tensor, Tensor]:
        _require_call_of(self.forward_graph, fwd_call_info)
        gradients = self.fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        return {fwd_call_info.graph_to_parent(t): grad for t, grad in gradients.items()}


def autodiff(
    graph: Graph,
    grads_provided: Optional[Iterable[Tensor]] = None,
    grads_required: Optional[Iterable[Tensor]] = None,
    called_graphs_grad_info: Optional[Mapping[Graph, GradGraphInfo]] = None,
    return_all_grad_graphs: bool = False,
) -> Any:
    """Build the gradient graph. `graph` gains, as outputs, the values that it needs."""
    if not isinstance(graph, Graph):
        raise TypeError(f"autodiff takes a Graph, not {graph!r}. Make one with ir.create_graph.")
    graph.ir._require_open()
    supplied = dict(called_graphs_grad_info or {})
    known = {forward._core: _derivative(info) for forward, info in supplied.items()}
    known[graph._core] = differentiate(
        graph._core,
        _among(graph.outputs, grads_provided, f"an output of {graph.name}"),
        _among(graph.inputs, grads_required, f"an input of {graph.name}"),
        known,
        whole_callees=return_all_grad_graphs,  # others may reuse them, and need other inputs
    )
    infos = {}
    for core, derivative in known.items():
        forward = Graph._of(graph.ir, core)
        is_supplied = forward in supplied and forward is not graph
        infos[forward] = supplied[forward] if is_supplied else _info(forward, derivative)
    return infos if return_all_grad_graphs else infos[graph]


def _among(allowed: Sequence[Tensor], chosen: Optional[Iterable[Tensor]], role: str) -> List[Value]:
    tensors = list(allowed if chosen is None else chosen)
    members = set(allowed)
    for tensor in tensors:
        if tensor not in members:
            raise ValueError(f"{tensor!r} is not {role}. Use the graph's own tensors.")
    return [tensor._value for tensor in tensors]


def _derivative(info: GradGraphInfo) -> Derivative:
    inputs = [(c.fwd_tensor._value, c.connection_type is _GRADIENT) for c in info.expected_inputs]
    outputs = [tensor._value for tensor in info.outputs]
    return Derivative(info.graph._core, inputs, outputs)


def _info(forward: Graph, derivative: Derivative) -> GradGraphInfo:
    return GradGraphInfo(
        Graph._of(forward.ir, derivative.graph),
        forward,
        (
            ExpectedConnection(_GRADIENT if is_gradient else _VALUE, Tensor._of(value))
            for value, is_gradient in derivative.inputs
        ),
        (ExpectedConnection(_GRADIENT, Tensor._of(value)) for value in derivative.outputs),
    )


def _require_call_of(graph: Graph, call: CallSiteInfo) -> None:
    if graph not in call._graphs:
        raise TypeError(f"Expected a call of {graph.name}, not of {call.called_graph}.")
