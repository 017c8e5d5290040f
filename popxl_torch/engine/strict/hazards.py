"""Warn of what the SDK compiles, but would not run as the program seems to expect."""

import ast
import functools
import linecache
from typing import Dict, Iterator, Optional, Set, Tuple

from ..ir import dtypes
from ..ir.aliases import Aliases
from ..ir.graph import Alias, Graph, Node, Value
from ..ir.notices import warn
from ..ops import control, indexing, shaping
from ..ops.products import MATMUL

_BY_POSITION = (
    *(shaping.SLICE, shaping.SPLIT, shaping.CONCAT, MATMUL, control.HOST_STORE),
    *(indexing.GATHER, indexing.SCATTER, indexing.DYNAMIC_SLICE, indexing.DYNAMIC_UPDATE),
)
_COLLECTIVE_DTYPES = (dtypes.float16, dtypes.float32, dtypes.int32, dtypes.uint32)


def warn_of_hazards(main: Graph, variables: Set[Value]) -> None:
    writes, files = _InputWrites(), set()
    for graph in main.reachable():
        for node in graph.nodes:
            files.add(node.location.rpartition(":")[0])
            _check_shards(node)
            _check_collective_dtype(node)
            _check_lost_writes(node, writes, variables)
    for error in filter(None, map(_newer_syntax, sorted(files))):
        warn(
            f"{error.msg}. The SDK runs on Python 3.8, so write this in its syntax.",
            f"{error.filename}:{error.lineno}",
        )


def _check_collective_dtype(node: Node) -> None:
    if node.op.collective and node.inputs[0].dtype not in _COLLECTIVE_DTYPES:
        warn(
            f"The SDK's collectives take float16, float32, int32 and uint32, not "
            f"{node.inputs[0].dtype.name}. Cast to one of those first.",
            node.location,
        )


def _check_shards(node: Node) -> None:
    shard = next((value for value in node.inputs if value.spec.meta_shape), None)
    if shard is None or node.callees:
        return
    if node.op in _BY_POSITION or any(
        _is_nonuniform_constant(value, shard) for value in node.inputs
    ):
        warn(
            f"{node.op.name} depends on the order of the elements in a shard, {shard.name!r}, "
            "which an IPU chooses. First gather it with ops.collectives.replicated_all_gather.",
            node.location,
        )


def _is_nonuniform_constant(value: Value, shard: Value) -> bool:
    """Return whether `value` is a constant of the shard's shape whose elements differ."""
    data = value.data
    return data is not None and value.shape == shard.shape and len(data.unique()) > 1


class _InputWrites:
    """For each graph, the inputs that it writes in place."""

    def __init__(self) -> None:
        self._known: Dict[Graph, Dict[Value, Tuple[Node, bool]]] = {}

    def __getitem__(self, graph: Graph) -> Dict[Value, Tuple[Node, bool]]:
        """Return each written input's last writer, and whether the graph uses that write."""
        if graph not in self._known:
            aliases, inputs = Aliases(graph), set(graph.inputs)
            writers: Dict[Value, Node] = {}
            unread: Set[Value] = set()
            for node in graph.nodes:
                if node.alias is not Alias.VIEW:
                    unread.difference_update(aliases.bases(node.inputs))
                for base in inputs.intersection(aliases.bases(self._changed(node))):
                    writers[base] = node
                    unread.add(base)
            unread.difference_update(aliases.bases(graph.outputs))
            self._known[graph] = {v: (node, v not in unread) for v, node in writers.items()}
        return self._known[graph]

    def _changed(self, node: Node) -> Iterator[Value]:
        """Return the values that a node changes, less by-reference inputs left untouched."""
        if not node.by_ref:
            return iter(node.written)
        (callee,) = node.callees
        return (node.inputs[i] for i in node.by_ref if callee.inputs[i] in self[callee])


def _check_lost_writes(node: Node, writes: _InputWrites, variables: Set[Value]) -> None:
    is_branch, is_loop = node.op is control.CONDITIONAL, node.op is control.REPEAT
    parameters = [(value, writes[callee]) for callee in node.callees for value in callee.inputs]
    for index, ((value, written), argument) in enumerate(zip(parameters, node.inputs[is_branch:])):
        is_carried = is_loop and index < len(node.outputs)
        if value not in written or index in node.by_ref or is_carried:
            continue
        writer, is_used = written[value]
        if is_loop or argument in variables or not is_used:
            advice = "Return the result" if is_branch else "Annotate it as popxl.TensorByRef"
            warn(
                f"{writer.op.name} writes to {value.name!r}, but the {node.op.name} at "
                f"{node.location} passes that by value, so the caller never sees it. "
                f"{advice}, or use the op's copying form.",
                writer.location,
            )


@functools.lru_cache(maxsize=None)
def _newer_syntax(file: str) -> Optional[SyntaxError]:
    if not file.endswith(".py"):  # a notebook's cell need not be plain Python
        return None
    try:
        ast.parse("".join(linecache.getlines(file)), file, feature_version=(3, 8))
    except SyntaxError as error:
        return error
    return None
