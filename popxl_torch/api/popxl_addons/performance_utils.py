"""Estimates of the arithmetic that a program does."""

import math
from collections import Counter
from typing import Callable, Dict, Mapping, Tuple

import popxl

from popxl_torch.engine.ir.graph import Graph, Node
from popxl_torch.engine.ops import control

#: Operations by the name of a graph and the kind of op in it.
Breakdown = Dict[Tuple[str, str], int]

# For each element: a term of the mean, three for the variance, and one each to normalise, scale
# and shift.
_NORM_COST = 7


def matmul_flops(op: Node) -> int:
    """A multiplication and an addition for each term."""
    return 2 * math.prod(op.outputs[0].shape) * op.inputs[0].shape[-1]


def elementwise_binary_flops(op: Node) -> int:
    return math.prod(op.outputs[0].shape)


def group_norm_flops(op: Node) -> int:
    return _NORM_COST * math.prod(op.inputs[0].shape)


_COUNTERS: Dict[str, Callable[[Node], int]] = {
    "matmul": matmul_flops,
    **dict.fromkeys(("add", "sub", "mul", "div"), elementwise_binary_flops),
    **dict.fromkeys(("group_norm", "layer_norm"), group_norm_flops),
    "layer_norm_gradients": lambda op: 2 * group_norm_flops(op),
}


def total_FLOPs(ir: popxl.Ir) -> int:
    """The matmuls, normalisations and basic arithmetic of one run, on all replicas."""
    return sum(evaluate_ir_FLOPs(ir).values())


def evaluate_ir_FLOPs(ir: popxl.Ir) -> Breakdown:
    """The breakdown of one run, on all replicas."""
    breakdown = evaluate_FLOPs(ir.main_graph)
    return {key: count * ir.replication_factor for key, count in breakdown.items()}


def evaluate_FLOPs(graph: popxl.Graph) -> Breakdown:
    """The breakdown of one call on one replica. A conditional counts as its dearer branch."""
    known: Dict[Graph, Breakdown] = {}

    def visit(core: Graph) -> Breakdown:
        if core not in known:
            counts: Counter = Counter()
            for node in core.nodes:
                if node.callees:
                    inner = max(map(visit, node.callees), key=lambda b: sum(b.values()))
                    rounds = node.attrs["count"] if node.op is control.REPEAT else 1
                    counts.update({key: rounds * count for key, count in inner.items()})
                elif node.op.name in _COUNTERS:
                    counts[core.name or "main", node.op.name] += _COUNTERS[node.op.name](node)
            known[core] = dict(counts)
        return known[core]

    return visit(graph._core)


def print_FLOPs(
    flops_breakdown: Mapping[Tuple[str, str], int],
    mode: str = "type",
    numerical_format: str = "nearest3",
) -> None:
    """Print a breakdown by the "type" of op or by "graph", the dearest first, and its total."""
    if mode not in ("graph", "type"):
        raise ValueError(f"mode is 'type' or 'graph', not {mode!r}.")
    totals: Counter = Counter()
    for (graph, kind), count in flops_breakdown.items():
        totals[kind if mode == "type" else graph] += count
    for name, count in [*totals.most_common(), ("total", sum(totals.values()))]:
        print(f"{name}: {format_flops_scientific(count, numerical_format)}")


def format_flops_scientific(val: float, format: str = "nearest3") -> str:
    """With "nearest3" the exponent is a multiple of three; with "nearest" it is any."""
    steps = {"nearest3": 3, "nearest": 1}
    if format not in steps:
        raise ValueError(f"format is one of {tuple(steps)}, not {format!r}.")
    exponent = int(f"{val:e}".partition("e")[2]) // steps[format] * steps[format]
    return f"{val / 10**exponent:.2f}e{exponent}"
