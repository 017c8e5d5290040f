"""Running one graph from another."""

from typing import Any, Dict, List, Tuple

from popxl_torch.engine.ir.graph import Node, Value
from popxl_torch.engine.ops import control

from ..graph import Graph
from ..tensor import Tensor
from ._arguments import Arguments, Named
from ._record import current_core, recorded


class CallSiteInfo:
    """Connects the tensors of a called graph with the caller's. It follows later changes."""

    def __init__(self, subgraph_op: Node) -> None:
        self._node = subgraph_op
        self._parents: Dict[Value, Value] = {}

    @property
    def called_graph(self) -> Graph:
        return self._graphs[0]

    @property
    def inputs(self) -> Tuple[Tensor, ...]:
        return tuple(map(Tensor._of, self._node.inputs))

    @property
    def outputs(self) -> Tuple[Tensor, ...]:
        return tuple(map(Tensor._of, self._node.outputs))

    def parent_input(self, idx: int) -> Tensor:
        return Tensor._of(self._node.inputs[idx])

    def parent_output(self, idx: int) -> Tensor:
        return Tensor._of(self._node.outputs[idx])

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_input_index(self, idx: int) -> int:
        return idx

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        """An input that is also an output counts as an input."""
        value = graph_tensor._value
        if value not in self._parents:  # the callee may have gained outputs
            outputs = [self._ends(graph)[1] for graph in self._graphs]
            pairs = self._passed() + [p for each in outputs for p in zip(each, self._node.outputs)]
            self._parents = dict(reversed(pairs))
        if value not in self._parents:
            raise ValueError(f"{graph_tensor!r} is no input or output of {self.called_graph}.")
        return Tensor._of(self._parents[value])

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        for inner, outer in self._passed():
            if outer.handle is parent_tensor:
                return Tensor._of(inner)
        raise ValueError(f"{parent_tensor!r} is not passed to {self.called_graph} here.")

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        """Copy this input back when the call ends, as if it were a `TensorByRef`."""
        self.parent_to_graph(parent_tensor)
        self._node.by_ref.add(self._node.inputs.index(parent_tensor._value))

    @property
    def _graphs(self) -> Tuple[Graph, ...]:
        return (self._node.callees[0].handle,)

    def _ends(self, graph: Graph) -> Tuple[List[Value], List[Value]]:
        """The graph's inputs and outputs that the caller sees."""
        return graph._core.inputs, graph._core.outputs

    def _passed(self) -> List[Tuple[Value, Value]]:
        """Each input of the callee, with the caller's value for it."""
        inner = [value for graph in self._graphs for value in self._ends(graph)[0]]
        return list(zip(inner, control.arguments(self._node)))


def call(graph: Graph, *inputs: Any, inputs_dict: Named = None) -> Tuple[Tensor, ...]:
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: Named = None, check_inputs: bool = True
) -> CallSiteInfo:
    """Without `check_inputs`, a missing input is reported only when a Session compiles the call."""
    arguments = Arguments(graph, inputs, inputs_dict, check_inputs)
    node = control.add_call(current_core(), graph._core, arguments.values)
    node.fault = arguments.fault
    recorded(node)
    return CallSiteInfo(node)
