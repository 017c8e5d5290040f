"""Copying and moving recorded ops between graphs, for which PopXL has no public calls."""

from dataclasses import replace
from typing import Dict

import popxl
from popxl_addons.utils import suffix_graph_name

from popxl_torch.engine.graph import Node, Value
from popxl_torch.engine.ops.control import CALL


def clone(graph: popxl.Graph) -> popxl.Graph:
    """A new graph with the same inputs, ops, ordering and outputs."""
    if graph is graph.main_graph:
        raise ValueError("The main graph cannot be copied. Make a graph with create_graph.")
    copy = graph.ir.create_empty_graph(suffix_graph_name(graph.name, "copy"))
    source, target = graph._core, copy._core
    values: Dict[Value, Value] = {}
    nodes: Dict[Node, Node] = {}

    def twin(value: Value) -> Value:
        if value not in values:
            values[value] = replace(value, graph=target, handle=None)
            popxl.Tensor._of(values[value])
        return values[value]

    target.inputs = list(map(twin, source.inputs))
    target.by_ref = set(map(twin, source.by_ref))
    for node in source.nodes:
        nodes[node] = replace(
            node,
            inputs=list(map(twin, node.inputs)),
            outputs=list(map(twin, node.outputs)),
            attrs=dict(node.attrs),
            by_ref=set(node.by_ref),
            after=[nodes[earlier] for earlier in node.after if earlier in nodes],
        )
        if node.op is CALL:
            nodes[node].attrs["caller"] = target
            node.callees[0].calls.append(nodes[node])
    target.nodes = list(nodes.values())
    target.outputs = list(map(twin, source.outputs))
    return copy


def move_ops(graph: popxl.Graph, body: popxl.Graph) -> Dict[popxl.Tensor, popxl.Tensor]:
    """Move all ops and outputs to `body`. Returns its new input for each tensor that stays.

    Those are the graph's inputs and variables, and all are by reference.
    """
    source, target = graph._core, body._core
    made = dict.fromkeys(value for node in source.nodes for value in node.outputs)
    outside: Dict[Value, Value] = {}

    def inside(value: Value) -> Value:
        if value in made:
            return value
        if value not in outside:
            outside[value] = replace(value, graph=target, handle=None)
            popxl.Tensor._of(outside[value])
        return outside[value]

    for value in made:
        tensor = graph._tensors.pop(popxl.Tensor._of(value).name)
        value.graph = target
        popxl.Tensor.__init__(tensor, value)  # the same object, now listed by the body
    for node in source.nodes:
        node.inputs = list(map(inside, node.inputs))
        if node.op is CALL:
            node.attrs["caller"] = target
    target.nodes, source.nodes = source.nodes, []
    target.outputs, source.outputs = list(map(inside, source.outputs)), []

    passed = {outer: inner for outer, inner in outside.items() if outer.data is None}
    target.inputs.extend(passed.values())
    target.by_ref.update(passed.values())
    return {outer.handle: inner.handle for outer, inner in passed.items()}
