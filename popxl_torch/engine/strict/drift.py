"""Warn of copies of a float16 variable that stochastic rounding would let drift apart."""

from typing import Dict, Iterator, Optional, Sequence, Tuple

from ..ir import dtypes
from ..ir.aliases import Aliases
from ..ir.graph import Graph, Node, Value
from ..ir.notices import warn
from ..ir.state import Variable
from ..ops import control
from ..ops.updates import ASSIGN


def warn_of_drifting_copies(main: Graph, variables: Sequence[Variable]) -> None:
    copied = {
        variable.value or variable.buffer: variable
        for variable in variables
        if variable.buffer.spec.dtype is dtypes.float16 and variable.shards < variable.grouping.size
    }
    for graph in main.reachable() if copied else ():
        for target, node in _rounded_separately(graph):
            if target in copied:
                variable = copied.pop(target)
                warn(
                    f"Each copy of the float16 variable made at {variable.location} is rounded at "
                    "random on its own replica here, so the copies may drift apart. Slice it over "
                    f"all its {variable.grouping.size} holders, or let an all-reduce give them one "
                    "result.",
                    node.location,
                )


def _rounded_separately(graph: Graph) -> Iterator[Tuple[object, Node]]:
    """Yield each buffer or tensor that ends up with a result that each replica rounds alone."""
    aliases = Aliases(graph)
    # For each tensor, the node that last computed it. Loads and collectives round nothing apart.
    computed: Dict[Value, Optional[Node]] = {}

    def source(value: Value, user: Node) -> Optional[Node]:
        return computed.get(aliases.bases([value])[0], user)

    for node in graph.nodes:
        if node.op is control.REMOTE_STORE and source(node.inputs[1], node):
            yield node.attrs["buffer"], node
        is_exact = node.op.collective or node.op is control.REMOTE_LOAD
        maker = source(node.inputs[1], node) if node.op is ASSIGN else None if is_exact else node
        results = [value for value in node.outputs if aliases.bases([value]) == [value]]
        computed.update(dict.fromkeys([*results, *aliases.bases(node.written)], maker))
    yield from ((value, node) for value, node in computed.items() if node)
