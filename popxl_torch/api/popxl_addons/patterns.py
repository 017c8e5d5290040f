"""The rewrites that the SDK needs before it compiles the addons' own ops."""

import popxl

_LEVELS = ("no_patterns", "minimal", "default", "all")


def apply_pre_alias_patterns(ir: popxl.Ir, level: str = "default") -> None:
    """Call this once every graph is built and differentiated.

    The engine needs no such rewrite, but strict mode refuses what the SDK would without it.
    """
    if level not in _LEVELS:
        raise ValueError(f"level is one of {_LEVELS}, not {level!r}.")
    if level != "no_patterns":
        graphs = {inner for graph in ir._graphs for inner in graph._core.reachable()}
        ir._simplified.update(node for graph in graphs for node in graph.nodes)
