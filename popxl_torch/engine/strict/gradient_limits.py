"""What the SDK cannot differentiate, and what a program should write instead."""

from typing import Container, Optional

from ..ir.graph import Alias, Graph, Node, ProgramError
from ..ops.collectives import ALL_REDUCE, REGION_ADVICE, SCATTERED
from ..ops.control import REPEAT
from ..ops.elementwise import DETACH, SCALED_ADD

_INSTEAD = {
    ALL_REDUCE: REGION_ADVICE,
    SCATTERED: "Use replicated_all_reduce_identical_grad_inputs, and then replicated_slice.",
    REPEAT: "Call the graph once for each round, with ops.call.",
    SCALED_ADD: "Write a * X + b * Y.",
}


def refusal(node: Node) -> ProgramError:
    advice = _advice(node) or "Leave its result out of grads_provided, or detach it."
    return ProgramError(
        f"A gradient reaches {_describe(node)}, which cannot be differentiated. {advice}"
    )


def stop_warning(node: Node) -> Optional[str]:
    """Return the warning for a gradient that stops at this node, or None if that is expected."""
    advice = _advice(node)
    return advice and f"The gradient stops at {_describe(node)}. {advice}"


def refuse_writes(forward: Graph, supplied: Container[Graph]) -> None:
    """Raise if a graph, or a callee whose gradient is not `supplied`, writes in place."""
    pending, seen = [forward], {forward}
    while pending:
        graph = pending.pop()
        for node in graph.nodes:
            if node.written:
                advice = "Write a = a + b for a += b, and use ops without a trailing underscore."
                if node.callees:
                    advice = "Take its inputs by value, not as TensorByRef."
                raise ProgramError(
                    f"The graph {graph.name} contains a modifying op, {_describe(node)}, "
                    f"so it cannot be differentiated. {advice}"
                )
            pending += [g for g in node.callees if g not in seen and g not in supplied]
            seen.update(node.callees)


def _advice(node: Node) -> Optional[str]:
    is_view = node.alias is Alias.VIEW and node.op is not DETACH
    return "Use the form without the underscore." if is_view else _INSTEAD.get(node.op)


def _describe(node: Node) -> str:
    underscore = "_" if node.alias is Alias.VIEW else ""
    return f"{node.op.name}{underscore} at {node.location}"
