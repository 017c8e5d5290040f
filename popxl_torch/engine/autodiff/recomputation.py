"""Recompute parts of a graph inside its gradient graph, so that their results need no saving."""

from dataclasses import replace
from typing import Callable, Dict, List

from ..ir.graph import Graph, Node, ProgramError, Value
from ..ops import control

_TRANSFERS = (control.HOST_LOAD, control.HOST_STORE, control.REMOTE_STORE)


def recompute(
    forward: Graph, target: Graph, wanted: Dict[Value, Value], local: Callable[[Value], Value]
) -> None:
    """Start `target` with copies of the nodes that make the keys of `wanted`.

    `wanted` gives `target`'s value for each. `local` gives it for what is not recomputed: the
    inputs, outputs and constants of `forward`.
    """
    at_hand = {*forward.inputs, *forward.outputs}
    missing, sources = set(wanted), []
    for node in reversed(forward.nodes):
        if missing.intersection(node.outputs):
            _require_repeatable(node, forward)
            missing.update(value for value in node.inputs if value not in at_hand)
            sources.append(node)
    made: Dict[Value, Value] = {}
    copies: List[Node] = []
    for node in reversed(sources):
        inputs = [made.get(value) or local(value) for value in node.inputs]
        outputs = [wanted.get(v) or Value(target, v.spec, v.name) for v in node.outputs]
        made.update(zip(node.outputs, outputs))
        copy = replace(node, inputs=inputs, outputs=outputs, attrs=dict(node.attrs), after=())
        if node.op is control.CALL:
            copy.attrs["caller"] = target
            node.callees[0].calls.append(copy)
        copies.append(copy)
    target.nodes[:0] = copies


def _require_repeatable(node: Node, forward: Graph) -> None:
    inner = [each for callee in node.callees for g in callee.reachable() for each in g.nodes]
    for each in [node, *inner]:
        if each.op in _TRANSFERS:
            raise ProgramError(
                f"The gradient of the branch {forward.name} runs it again, which would repeat "
                f"{each.op.name} at {each.location}. Move the transfer out of the branch."
            )
