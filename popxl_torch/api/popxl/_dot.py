"""Graphs in Graphviz's language."""

import json
from typing import Dict, Iterable, Union

from popxl_torch.engine.ir.graph import Graph, Node, Value


def as_dot(graphs: Iterable[Graph]) -> str:
    """Return a cluster for each graph, with boxes for its ops and ovals for its tensors."""
    lines = ["digraph ir {"]
    numbers: Dict[Union[Node, Value], int] = {}

    def vertex(item: Union[Node, Value]) -> int:
        if item not in numbers:
            numbers[item] = len(numbers)
            if isinstance(item, Node):
                shape, words = "box", [item.op.name, *(callee.name for callee in item.callees)]
            else:
                shape, words = "oval", [item.name, str(item.spec)]
            lines.append(f"{numbers[item]} [shape={shape}, label={_quoted(*words)}]")
        return numbers[item]

    for index, graph in enumerate(graphs):
        lines += [f"subgraph cluster_{index} {{", f"label={_quoted(graph.name or 'main')}"]
        for node in graph.nodes:
            box = vertex(node)
            lines += [f"{vertex(value)} -> {box}" for value in node.inputs]
            lines += [f"{box} -> {vertex(value)}" for value in node.outputs]
        lines.append("}")
    return "\n".join([*lines, "}\n"])


def _quoted(*lines: str) -> str:
    return json.dumps("\n".join(lines), ensure_ascii=False)
