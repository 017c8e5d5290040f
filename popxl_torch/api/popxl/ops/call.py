"""Running one graph from another: calls, loops and conditionals."""

from typing import Any, Dict, Iterable, List, Mapping, Optional, Tuple

from popxl_torch.engine.graph import Node, ProgramError, Value
from popxl_torch.engine.ops import control

from .. import dtypes
from ..context import get_current_graph
from ..graph import Graph
from ..tensor import Tensor, _as_tensor, _local_value
from ._record import current_core, recorded

_Named = Optional[Mapping[Tensor, Any]]


class CallSiteInfo:
    """Connects the tensors of a called graph with the caller's. It follows later changes."""

    def __init__(self, subgraph_op: Node) -> None:
        self._node = subgraph_op

    @property
    def called_graph(self) -> Graph:
        return self._node.callees[0].handle

    @property
    def inputs(self) -> Tuple[Tensor, ...]:
        return tuple(map(Tensor._of, self._node.inputs))

    @property
    def outputs(self) -> Tuple[Tensor, ...]:
        return tuple(map(Tensor._of, self._node.outputs))

    def parent_input(self, idx: int) -> Tensor:
        return self.inputs[idx]

    def parent_output(self, idx: int) -> Tensor:
        return self.outputs[idx]

    def graph_to_parent_input_index(self, idx: int) -> int:
        return idx

    parent_to_graph_input_index = graph_to_parent_input_index
    graph_to_parent_output_index = parent_to_graph_output_index = graph_to_parent_input_index

    def graph_to_parent(self, graph_tensor: Tensor) -> Tensor:
        inside = self.called_graph.inputs + self.called_graph.outputs
        if graph_tensor not in inside:
            raise ValueError(f"{graph_tensor!r} is no input or output of {self.called_graph.name}.")
        return (self.inputs + self.outputs)[inside.index(graph_tensor)]

    def parent_to_graph(self, parent_tensor: Tensor) -> Tensor:
        if parent_tensor not in self.inputs:
            raise ValueError(f"{parent_tensor!r} is not an input of this call.")
        return self.called_graph.inputs[self.inputs.index(parent_tensor)]

    def set_parent_input_modified(
        self, parent_tensor: Tensor, infer_modified_regions: bool = False
    ) -> None:
        self._node.by_ref.add(self.called_graph.inputs.index(self.parent_to_graph(parent_tensor)))


def call(graph: Graph, *inputs: Any, inputs_dict: _Named = None) -> Tuple[Tensor, ...]:
    return call_with_info(graph, *inputs, inputs_dict=inputs_dict).outputs


def call_with_info(
    graph: Graph, *inputs: Any, inputs_dict: _Named = None, check_inputs: bool = True
) -> CallSiteInfo:
    node = control.add_call(current_core(), graph._core, _arguments(graph, inputs, inputs_dict))
    recorded(node)
    return CallSiteInfo(node)


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: _Named = None
) -> Tuple[Tensor, ...]:
    """Each output becomes the input at its position in the next round."""
    if repeat_count < 0:
        raise ValueError(f"A graph cannot be repeated {repeat_count} times.")
    if len(graph.outputs) > len(graph.inputs):
        raise ValueError(f"{graph.name} has more outputs than inputs to carry them into.")
    arguments = _arguments(graph, inputs, inputs_dict)
    if len(set(arguments)) < len(arguments):
        raise ProgramError("repeat cannot take one tensor in two positions. Pass ops.identity(t).")
    return tuple(recorded(control.add_repeat(current_core(), graph._core, repeat_count, arguments)))


def conditional(
    cond: Tensor,
    then_branch: Graph,
    else_branch: Graph,
    then_inputs: Optional[Iterable[Any]] = None,
    else_inputs: Optional[Iterable[Any]] = None,
    then_inputs_dict: _Named = None,
    else_inputs_dict: _Named = None,
) -> Tuple[Tensor, ...]:
    if _local_value(cond).dtype is not dtypes.bool or cond.nelms != 1:
        raise ProgramError(f"A condition is one bool, unlike {cond!r}.")
    if len(then_branch.outputs) != len(else_branch.outputs):
        raise ValueError(f"{then_branch.name} and {else_branch.name} differ in their outputs.")
    if then_branch._by_ref_inputs or else_branch._by_ref_inputs:
        raise NotImplementedError("A branch takes no by-reference input. Use a remote buffer.")
    arguments = [
        *_arguments(then_branch, then_inputs or (), then_inputs_dict),
        *_arguments(else_branch, else_inputs or (), else_inputs_dict),
    ]
    branches = (then_branch._core, else_branch._core)
    return tuple(
        recorded(control.add_conditional(current_core(), cond._value, branches, arguments))
    )


def _arguments(graph: Graph, positional: Iterable[Any], named: _Named) -> List[Value]:
    caller = get_current_graph()
    if graph.ir is not caller.ir or caller._core in graph._core.reachable():
        raise ValueError(f"{graph.name} is in another Ir than its caller, or would call itself.")
    flat = []
    for argument in positional:
        single = isinstance(argument, Tensor) or getattr(argument, "ndim", None) == 0
        flat += list(argument) if isinstance(argument, Iterable) and not single else [argument]
    inputs = graph.inputs
    if len(flat) > len(inputs):
        raise ValueError(f"{graph.name} takes {len(inputs)} inputs, but was given {len(flat)}.")
    given: Dict[Tensor, Any] = dict(zip(inputs, flat))
    for tensor, argument in (named or {}).items():
        if tensor in given or tensor not in inputs:
            raise ValueError(f"{tensor!r} is given twice, or is not an input of {graph.name}.")
        given[tensor] = argument
    missing = [tensor.name for tensor in inputs if tensor not in given]
    if missing:
        raise ValueError(f"The call of {graph.name} lacks the inputs {missing}.")
    return [_local_value(_as_tensor(given[tensor], tensor.dtype)) for tensor in inputs]
