"""Turning a finished graph into a loop."""

import popxl
from popxl import ops
from popxl_addons._graph_surgery import move_ops
from popxl_addons.utils import suffix_graph_name


def repeat_graph(graph: popxl.Graph, repeat_count: int) -> popxl.Graph:
    """Move every op of a graph, even the main one, into a loop, and return the loop's body.

    Variables and inputs stay outside, and keep what each round writes to them. The graph's
    outputs become those of the last round.
    """
    if repeat_count <= 1:
        return graph
    body = graph.ir.create_empty_graph(suffix_graph_name(graph.name or "main", "repeated"))
    specs = [t.spec for t in graph.outputs]
    with body:
        # A loop's outputs are carried into its leading inputs, which this body never reads.
        for spec in specs:
            popxl.graph_input(**spec, name="carried")
    passed = move_ops(graph, body)

    with graph:
        unread = [ops.init(**spec) for spec in specs]
        results = ops.repeat(body, repeat_count, *unread, *passed)
    for node in graph._core.nodes:
        node.after = ()  # an open sequence may still end in an op that has left the graph
    # Existing calls of the graph have these outputs already.
    graph._core.outputs = [t._value for t in results]
    return body
