"""Warn of copies of a float16 variable that stochastic rounding would let drift apart."""

from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

from ..ir import dtypes
from ..ir.aliases import Aliases
from ..ir.graph import Graph, Node, Result, Value
from ..ir.notices import warn
from ..ir.state import Buffer, Grouping, Variable
from ..ops import control
from ..ops.collectives import ALL_GATHER
from ..ops.shaping import CONCAT
from ..ops.updates import ASSIGN, ZERO


class _Rounding(NamedTuple):
    """The node that last rounded a value, and the replicas that are sure to share its result."""

    node: Node
    shared_by: Optional[Grouping] = None

    def separates(self, holders: Grouping) -> bool:
        if self.shared_by is None:
            return True
        return len(set(zip(holders.assignment, self.shared_by.assignment))) > holders.count


_Roundings = Tuple[Optional[_Rounding], ...]  # None: no replica has rounded the value.


def warn_of_drifting_copies(main: Graph, variables: Sequence[Variable]) -> None:
    copied = [
        variable
        for variable in variables
        if variable.buffer.spec.dtype is dtypes.float16 and variable.shards < variable.grouping.size
    ]
    if not copied:
        return
    tracer = _Tracer()
    in_main = tracer.follow(main, ())
    for variable in copied:
        stored = tracer.stores.get(variable.buffer, [])
        found = [rounding for entry, rounding in stored if entry in (None, variable.entry)]
        for rounding in filter(None, [in_main.get(variable.value)] if variable.value else found):
            if rounding.separates(variable.grouping):
                warn(
                    f"Each copy of the float16 variable made at {variable.location} is rounded at "
                    "random on its own replica here, so the copies may drift apart. Slice it over "
                    f"all its {variable.grouping.size} holders, or let an all-reduce give them one "
                    "result.",
                    rounding.node.location,
                )
                break


class _Tracer:
    def __init__(self) -> None:
        #: The entry, if it is constant, and the rounding of each store of a rounded value.
        self.stores: Dict[Buffer, List[Tuple[Optional[int], _Rounding]]] = {}
        self._known: Dict[Tuple[Graph, _Roundings], Dict[Value, Optional[_Rounding]]] = {}

    def follow(self, graph: Graph, inputs: _Roundings) -> Dict[Value, Optional[_Rounding]]:
        """Return the rounding of each of a graph's values when it ends."""
        if (graph, inputs) in self._known:
            return self._known[graph, inputs]
        aliases, state = Aliases(graph), dict(zip(graph.inputs, inputs))

        def read(value: Value) -> Optional[_Rounding]:
            return next(filter(None, map(state.get, aliases.bases([value]))), None)

        for node in graph.nodes:
            results = self._results(node, tuple(map(read, node.inputs)))
            changed = {*node.written, *(v for v in node.outputs if aliases.bases([v]) == [v])}
            for value in changed:
                state.update(dict.fromkeys(aliases.bases([value]), results.get(value)))
        state.update({value: read(value) for value in graph.outputs})
        self._known[graph, inputs] = state
        return state

    def _results(self, node: Node, operands: _Roundings) -> Dict[Value, Optional[_Rounding]]:
        """Return the rounding of a node's outputs, and of the inputs that it writes."""
        if node.callees:
            return self._through_callees(node, operands)
        if node.op is control.REMOTE_STORE and operands[1]:
            offset, stores = node.inputs[0].data, self.stores.setdefault(node.attrs["buffer"], [])
            entry = None if offset is None else int(offset)
            stores.append((entry, operands[1]._replace(node=node)))
        return dict.fromkeys([*node.outputs, *node.written], _rounding_of(node, operands))

    def _through_callees(
        self, node: Node, operands: _Roundings
    ) -> Dict[Value, Optional[_Rounding]]:
        arguments = operands[node.op is control.CONDITIONAL :]
        results: Dict[Value, Optional[_Rounding]] = {}
        for callee in node.callees:
            state = self.follow(callee, arguments[: len(callee.inputs)])
            arguments = arguments[len(callee.inputs) :]
            by_ref = [(node.inputs[index], callee.inputs[index]) for index in node.by_ref]
            for outer, inner in [*zip(node.outputs, callee.outputs), *by_ref]:
                results[outer] = results.get(outer) or state.get(inner)
        return results


def _rounding_of(node: Node, operands: _Roundings) -> Optional[_Rounding]:
    if node.op.run is None or node.op is ZERO:
        return None
    if node.op is ASSIGN and node.inputs[0].dtype is node.inputs[1].dtype:
        return operands[1]
    if node.op is ALL_GATHER and operands[0] is None:
        return None
    if node.op.collective:
        return _Rounding(node, node.attrs["group"])
    if node.op.result is not Result.FRESH or node.op is CONCAT:  # It only moves elements.
        return next(filter(None, operands), None)
    return _Rounding(node)
