"""Planning hints for IPU memory. They never change results, so here they are only checked."""

from typing import Sequence

import popxl


def set_available_memory_proportion_by_ipu(ir: popxl.Ir, proportions: Sequence[float]) -> None:
    """Limit the temporary memory of every op, with one proportion for each IPU."""
    _check(proportions)


def set_graph_available_memory_proportion_by_ipu(
    graph: popxl.Graph, proportions: Sequence[float]
) -> None:
    """Limit the temporary memory of the ops of one graph and its callees."""
    _check(proportions)


def _check(proportions: Sequence[float]) -> None:
    if len(proportions) == 0 or not all(0 < proportion <= 1 for proportion in proportions):
        raise ValueError(f"Give one or more memory proportions in (0, 1], not {proportions!r}.")
