"""What strict mode refuses because the SDK would."""

from typing import Dict, List

from . import dtypes
from .graph import Alias, Graph, Node, ProgramError, Value
from .ops.collectives import SUM_BACKWARDS, SUM_FORWARDS

_NOT_ON_IPUS = (dtypes.bfloat16, dtypes.float64, dtypes.complex64, dtypes.complex128)


def check_node(node: Node, patterns_applied: bool) -> None:
    where = f"{node.op.name} at {node.location}"
    if node.op.fast_only:
        raise ProgramError(f"{where} exists only in fast mode, not on an IPU.")
    for value in node.inputs + node.outputs:
        if value.dtype in _NOT_ON_IPUS:
            raise ProgramError(f"{where} uses {value.dtype.name}, in which IPUs do not compute.")
    if node.op in (SUM_BACKWARDS, SUM_FORWARDS) and not patterns_applied:
        raise ProgramError(
            f"{where} does not compile as it is. Once every graph is built and differentiated, "
            "call popxl_addons.patterns.apply_pre_alias_patterns(ir)."
        )


def check_order(graph: Graph) -> None:
    """Refuse a write and another use of the same storage that could run in either order."""
    bit = {node: 1 << index for index, node in enumerate(graph.nodes)}
    ancestors: Dict[Node, int] = {}
    producers: Dict[Value, Node] = {}
    storage: Dict[Value, Value] = {}
    users: Dict[Value, List[Node]] = {}
    writers: Dict[Value, List[Node]] = {}
    for node in graph.nodes:
        ancestors[node] = bit[node]
        for parent in [*node.after, *(producers[v] for v in node.inputs if v in producers)]:
            ancestors[node] |= ancestors[parent]
        producers.update(dict.fromkeys(node.outputs, node))
        if node.alias is not Alias.NONE:
            storage[node.outputs[0]] = storage.get(node.inputs[0], node.inputs[0])
        if node.alias is Alias.VIEW:
            continue
        written = {storage.get(value, value) for value in node.written}
        for base in {storage.get(value, value) for value in node.inputs}:
            for earlier in (users if base in written else writers).get(base, ()):
                if not ancestors[node] & bit[earlier]:
                    raise ProgramError(
                        f"Inplacing ambiguity detected. {base.name} is written in place, and "
                        f"nothing orders {earlier.op.name} at {earlier.location} against "
                        f"{node.op.name} at {node.location}. Put both in one popxl.in_sequence()."
                    )
            if base in written:  # whatever follows this write also follows all that it does
                users[base], writers[base] = [], [node]
            users.setdefault(base, []).append(node)
