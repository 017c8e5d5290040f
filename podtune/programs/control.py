"""Control flow that both programs share."""

from typing import Callable, List, Sequence

import popxl
from popxl import Tensor, ops


def switch(mode: Tensor, branches: Sequence[Callable[[], None]]) -> None:
    """Run the branch that the integer `mode` names."""
    if len(branches) == 1:
        branches[0]()
        return
    ir = popxl.gir()
    first = ir.create_graph(lambda: branches[0]())  # a partial cannot be traced
    rest = ir.create_graph(lambda later: switch(later, branches[1:]), mode)
    ops.conditional(ops.equal(mode, popxl.constant(0)), first, rest, else_inputs=[mode - 1])


def for_each(
    count: int, body: Callable[..., Sequence[Tensor]], *carried: Tensor, backwards: bool = False
) -> List[Tensor]:
    """Loop over `body(index, *carried)`, which returns the next round's carried tensors."""

    def one_round(index: Tensor, *values: Tensor) -> List[Tensor]:
        return [index + (-1 if backwards else 1), *body(index, *values)]

    start = popxl.constant(count - 1 if backwards else 0)
    graph = popxl.gir().create_graph(one_round, start, *carried)
    return list(ops.repeat(graph, count, start, *carried)[1:])
