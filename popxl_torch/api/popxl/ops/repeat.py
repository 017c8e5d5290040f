"""Running a graph several times."""

import operator
from typing import Any, List, Tuple

from popxl_torch.engine.ir.graph import Node, ProgramError, Value
from popxl_torch.engine.ops import control

from .. import dtypes
from ..graph import Graph
from ..tensor import Tensor, graph_input, graph_output
from ._arguments import Arguments, Named
from ._record import current_core, recorded
from .call import CallSiteInfo, call


class _LoopSiteInfo(CallSiteInfo):
    """The SDK repeats a wrapper, whose inputs start with a counter and a condition.

    The caller's inputs keep the wrapper's indices, so the first is number 2. The wrapper's first
    output, the condition, does not reach the caller.
    """

    def __init__(self, subgraph_op: Node, wrapper: Graph) -> None:
        super().__init__(subgraph_op)
        self._wrapper = wrapper

    @property
    def _graphs(self) -> Tuple[Graph, ...]:
        return (self._wrapper,)

    def _ends(self, graph: Graph) -> Tuple[List[Value], List[Value]]:
        return graph._core.inputs[2:], graph._core.outputs[1:]

    def parent_input(self, idx: int) -> Tensor:
        if idx in (0, 1):
            raise IndexError("A loop's inputs 0 and 1 are its own. The caller's start at 2.")
        return super().parent_input(idx - 2 if idx > 0 else idx)

    def graph_to_parent_output_index(self, idx: int) -> int:
        return idx - 1

    def parent_to_graph_output_index(self, idx: int) -> int:
        return idx + 1


def repeat(
    graph: Graph, repeat_count: int, *inputs: Any, inputs_dict: Named = None
) -> Tuple[Tensor, ...]:
    """Each output becomes the input at its position in the next round."""
    return tuple(map(Tensor._of, _add_loop(graph, repeat_count, inputs, inputs_dict, True).outputs))


def repeat_with_info(
    graph: Graph,
    repeat_count: int,
    *inputs: Any,
    inputs_dict: Named = None,
    check_inputs: bool = True,
) -> CallSiteInfo:
    node = _add_loop(graph, repeat_count, inputs, inputs_dict, check_inputs)
    with graph.ir.create_empty_graph(f"{graph.name}__loop_wrapper") as wrapper:
        graph_input((), dtypes.int32, "counter")
        graph_output(graph_input((), dtypes.bool, "condition"))
        by_ref = graph._by_ref_inputs
        passed = [graph_input(name=t.name, by_ref=t in by_ref, **t.spec) for t in graph.inputs]
        for output in call(graph, passed):
            graph_output(output)
    return _LoopSiteInfo(node, wrapper)


def _add_loop(graph: Graph, count: int, inputs: Any, named: Named, check: bool) -> Node:
    if operator.index(count) < 0:
        raise ValueError(f"A graph cannot be repeated {count} times.")
    if isinstance(graph, Graph) and len(graph.outputs) > len(graph.inputs):
        raise ValueError(
            f"{graph.name} has more outputs than inputs to carry them into. Give it an input for "
            "each output, and mind that autodiff adds outputs."
        )
    arguments = Arguments(graph, inputs, named, check)
    if len(set(arguments.values)) < len(arguments.values):
        raise ProgramError("repeat cannot take one tensor in two positions. Pass ops.identity(t).")
    node = control.add_repeat(current_core(), graph._core, int(count), arguments.values)
    node.fault = arguments.fault
    recorded(node)
    return node
