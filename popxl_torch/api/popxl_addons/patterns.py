"""The rewrites that the SDK needs before it compiles the addons' own ops."""

from dataclasses import replace
from typing import Any, Iterable

import popxl

from popxl_torch.engine.ir.graph import Graph, Node, Value
from popxl_torch.engine.ir.notices import warn
from popxl_torch.engine.ops.collectives import SUM_BACKWARDS

_LEVELS = ("no_patterns", "minimal", "default", "all")


def apply_pre_alias_patterns(ir: popxl.Ir, level: str = "default") -> None:
    """Call this once every graph is built and differentiated.

    It turns the all-reduces of identical inputs into identities, without which strict mode
    refuses them, as the SDK's compiler does.
    """
    if level not in _LEVELS:
        raise ValueError(f"level is one of {_LEVELS}, not {level!r}.")
    if level != "no_patterns":
        _simplify({inner for graph in ir._graphs for inner in graph._core.reachable()})


def _simplify(graphs: Iterable[Graph]) -> None:
    for graph in graphs:
        for node in graph.nodes:
            if node.op is SUM_BACKWARDS:
                node.op = _IDENTITY


def _late_gradient(tape: Any, node: Node, grad: Value) -> Any:
    if node.attrs["group"].size > 1:
        warn(
            f"The patterns have already made an identity of the all-reduce at {node.location}, so "
            "on the SDK its gradient would not be summed. Call apply_pre_alias_patterns last."
        )
    assert callable(SUM_BACKWARDS.gradient)
    return SUM_BACKWARDS.gradient(tape, node, grad)


_IDENTITY = replace(SUM_BACKWARDS, gradient=_late_gradient)
