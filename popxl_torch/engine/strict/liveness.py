"""Warn of the conditionals that the SDK would drop, with the transfers in their branches.

The SDK leaves out every op that has no live output and no side effect. A call or a loop has the
side effects of its body. A conditional has none, whatever its branches do.
"""

from typing import AbstractSet, Dict, FrozenSet, List, NamedTuple, Set, Tuple

from ..ir.aliases import Aliases
from ..ir.graph import Graph, Node, Value
from ..ir.notices import warn
from ..ops import control

_TRANSFERS = (control.HOST_LOAD, control.HOST_STORE, control.REMOTE_STORE)


def warn_of_dropped_conditionals(main: Graph, variables: AbstractSet[Value]) -> None:
    for node in dict.fromkeys(_Liveness().of(main, frozenset(variables)).dropped):
        warn(
            "Nothing uses the outputs of this conditional, so the SDK drops it in silence, with "
            "the transfers and stores in its branches. Let both branches return a value that "
            "reaches a host_store outside it, through every conditional around it.",
            node.location,
        )


class _Result(NamedTuple):
    live: Set[Value]
    dropped: List[Node]


class _Liveness:
    def __init__(self) -> None:
        self._results: Dict[Tuple[Graph, FrozenSet[Value]], _Result] = {}
        self._effects: Dict[Tuple[Graph, bool], bool] = {}

    def of(self, graph: Graph, wanted: FrozenSet[Value]) -> _Result:
        """Return a graph's live values and dropped conditionals, if its caller reads `wanted`."""
        if (graph, wanted) not in self._results:
            aliases, dropped = Aliases(graph), []
            live = {*wanted, *aliases.bases(wanted)}
            for node in reversed(graph.nodes):
                changed = {v for v in node.written if live.intersection(aliases.bases([v]))}
                if changed or live.intersection(node.outputs) or self._has_effects(node):
                    operands = node.inputs
                    if node.callees:
                        operands, inner = self._through_callees(node, live | changed)
                        dropped += inner
                    live.update(operands, aliases.bases(operands))
                elif self._has_effects(node, in_branches=True):
                    dropped.append(self._first_conditional(node))
            self._results[graph, wanted] = _Result(live, dropped)
        return self._results[graph, wanted]

    def _through_callees(self, node: Node, live: Set[Value]) -> Tuple[List[Value], List[Node]]:
        """Return the operands that the callees need, and the conditionals dropped inside them."""
        operands = node.inputs[:1] if node.op is control.CONDITIONAL else []
        arguments, dropped = iter(control.arguments(node)), []
        for callee in node.callees:
            wanted = {inner for inner, outer in zip(callee.outputs, node.outputs) if outer in live}
            wanted.update(callee.inputs[i] for i in node.by_ref if node.inputs[i] in live)
            result = self.of(callee, frozenset(wanted))
            while node.op is control.REPEAT and not _carried(node, result.live) <= wanted:
                wanted |= _carried(node, result.live)
                result = self.of(callee, frozenset(wanted))
            operands += [
                outer for inner, outer in zip(callee.inputs, arguments) if inner in result.live
            ]
            dropped += result.dropped
        return operands, dropped

    def _has_effects(self, node: Node, in_branches: bool = False) -> bool:
        if node.op is control.CONDITIONAL and not in_branches:
            return False
        for callee in node.callees:
            if (callee, in_branches) not in self._effects:
                found = any(self._has_effects(inner, in_branches) for inner in callee.nodes)
                self._effects[callee, in_branches] = found
        is_inside = any(self._effects[callee, in_branches] for callee in node.callees)
        return is_inside or node.op in _TRANSFERS or node.op.has_effects

    def _first_conditional(self, node: Node) -> Node:
        """Return the first conditional with side effects, in a node that has none elsewhere."""
        while node.op is not control.CONDITIONAL:
            node = next(n for n in node.callees[0].nodes if self._has_effects(n, in_branches=True))
        return node


def _carried(loop: Node, live: Set[Value]) -> Set[Value]:
    """Return the values that one round of a loop passes to the next round's live inputs."""
    (body,) = loop.callees
    following = {body.inputs[index]: body.inputs[index] for index in loop.by_ref}
    following.update(zip(body.inputs, body.outputs[: len(loop.outputs)]))
    return {value for parameter, value in following.items() if parameter in live}
