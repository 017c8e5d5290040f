"""Copying and moving recorded ops between graphs, for which PopXL has no public calls."""

from dataclasses import replace
from typing import Collection, Dict, List, Tuple

import popxl
from popxl_addons.utils import suffix_graph_name

from popxl_torch.engine.ir.graph import Graph, Node, Value
from popxl_torch.engine.ops.control import CALL


def twin(value: Value, target: Graph) -> Value:
    """Return a new value of `target` with the same name, type, place and constant data."""
    return popxl.Tensor._of(replace(value, graph=target, handle=None))._value


def copy_node(node: Node, target: Graph, inputs: List[Value], outputs: List[Value]) -> Node:
    """Append the same op on other values to `target`, with no ordering constraints."""
    attrs, by_ref = dict(node.attrs), set(node.by_ref)
    copy = replace(node, inputs=inputs, outputs=outputs, attrs=attrs, by_ref=by_ref, after=())
    if node.op is CALL:
        copy.attrs["caller"] = target
        node.callees[0].calls.append(copy)
    target.nodes.append(copy)
    return copy


def clone(graph: popxl.Graph) -> Tuple[popxl.Graph, Dict[popxl.Tensor, popxl.Tensor]]:
    """Copy a graph's inputs, ops, ordering and outputs. Also return each tensor's twin."""
    if graph is graph.main_graph:
        raise ValueError("The main graph cannot be copied. Make a graph with create_graph.")
    copy = graph.ir.create_empty_graph(suffix_graph_name(graph.name, "copy"))
    source, target = graph._core, copy._core
    values: Dict[Value, Value] = {}
    nodes: Dict[Node, Node] = {}

    def twins(originals: Collection[Value]) -> List[Value]:
        for value in originals:
            if value not in values:
                values[value] = twin(value, target)
        return [values[value] for value in originals]

    target.inputs = twins(source.inputs)
    target.by_ref = set(twins(source.by_ref))
    for node in source.nodes:
        nodes[node] = copy_node(node, target, twins(node.inputs), twins(node.outputs))
        nodes[node].after = [nodes[earlier] for earlier in node.after if earlier in nodes]
    target.outputs = twins(source.outputs)
    twins([t._value for t in graph.constants])  # also those that no op reads
    return copy, {popxl.Tensor._of(old): new.handle for old, new in values.items()}


def remove_ops(graph: popxl.Graph, nodes: Collection[Node], heir: popxl.Graph) -> None:
    """Take ops out of a graph. Their results pass to `heir`, so that the graph cannot use them."""
    graph._core.nodes[:] = [node for node in graph._core.nodes if node not in nodes]
    for node in nodes:
        if node.op is CALL:
            node.callees[0].calls.remove(node)
        for value in node.outputs:
            del graph._tensors[popxl.Tensor._of(value).name]
            value.graph = heir._core


def move_ops(graph: popxl.Graph, body: popxl.Graph) -> Dict[popxl.Tensor, popxl.Tensor]:
    """Move all ops and outputs to `body`. Return its new input for each tensor that stays.

    Those are the graph's inputs and variables, and all are by reference.
    """
    source, target = graph._core, body._core
    made = dict.fromkeys(value for node in source.nodes for value in node.outputs)
    outside: Dict[Value, Value] = {}

    def inside(value: Value) -> Value:
        if value in made:
            return value
        if value not in outside:
            outside[value] = twin(value, target)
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
