"""Find the values that a gradient graph all-gathers again, so that only a shard is saved."""

from typing import Dict

from ..ir.graph import Graph, Node, Value
from ..ops.collectives import ALL_GATHER, SUM_BACKWARDS
from ..ops.shaping import RESHAPE, SLICE


def regathered(forward: Graph) -> Dict[Value, Node]:
    """Return each such value, with the node that makes it.

    They come from an all-gather whose gradient is summed over the same group, which is how
    sequence parallelism opens a region. The group therefore runs the gradient graph together.
    """
    gathers = {node.outputs[0]: node for node in forward.nodes if node.op is ALL_GATHER}
    found: Dict[Value, Node] = {}
    for node in forward.nodes:
        if node.op.run is SUM_BACKWARDS.run:  # the addons' patterns copy the op
            gather = gathers.get(node.inputs[0])
            if gather and gather.attrs["group"] == node.attrs["group"]:
                found.update({node.inputs[0]: gather, node.outputs[0]: node})
        elif node.op in (RESHAPE, SLICE) and node.inputs[0] in found:
            found.update(dict.fromkeys(node.outputs, node))
    return found
