"""Moving tensors and code between IPUs and tile sets. No value changes."""

from dataclasses import replace
from typing import Optional

from popxl_torch.engine.ir.graph import Place
from popxl_torch.engine.ops.elementwise import IDENTITY

from ..context import get_current_context, get_current_graph
from ..graph import Graph
from ..tensor import Tensor, _local_value
from ._record import apply


def _moved(t: Tensor, destination: Place) -> Tensor:
    with get_current_context()._moving_to(destination):
        return apply(IDENTITY, t)


def ipu_copy(t: Tensor, destination: int, source: Optional[int] = None) -> Tensor:
    place = _local_value(t).place
    if destination < 0 or (source or 0) < 0:
        raise ValueError(f"IPUs are numbered from 0, so no copy goes {source} to {destination}.")
    if place and source not in (None, place.ipu):
        raise ValueError(f"{t!r} is on IPU {place.ipu}, not {source}. Leave source out.")
    return _moved(t, replace(place or Place(), ipu=destination))


def io_tile_copy(t: Tensor) -> Tensor:
    """Copy to the other tile set of the tensor's IPU, or to the current one if it has none."""
    place, context = _local_value(t).place, get_current_context()
    here = Place(context.ipu_id, context.io_tile_set)
    return _moved(t, replace(place, io=not place.io) if place else here)


def remote_code_load(graph: Graph, destination: str) -> None:
    """Load a graph's code onto an IPU. This runtime has no code to load."""
    if graph is get_current_graph():
        raise ValueError("A graph cannot load its own code. Load it from the graph that calls it.")
    if destination != "executable":
        raise NotImplementedError(f"Code is loaded to 'executable', not to {destination!r}.")


def code_copy(graph: Graph, source: str, destination: str) -> None:
    if source not in ("remote", "buffer", "executable"):
        raise ValueError(f"Code lies in 'remote', 'buffer' or 'executable', not in {source!r}.")
    remote_code_load(graph, destination)
