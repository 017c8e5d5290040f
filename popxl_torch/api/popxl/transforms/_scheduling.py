"""Transforms that steer an IPU's schedule, and never change a value."""

from contextlib import contextmanager
from typing import Iterator

from popxl_torch.engine.ops import control
from popxl_torch.engine.ops.shaping import BROADCAST
from popxl_torch.engine.ops.updates import ASSIGN

from ..context import get_current_graph, in_sequence, io_tiles
from ..graph import Graph

_TRANSFERS = (control.REMOTE_LOAD, control.REMOTE_STORE, control.HOST_LOAD, control.HOST_STORE)


def decompose_sum(graph: Graph) -> Graph:
    """Add partial gradients as they appear, which gradient graphs here always do."""
    return graph


@contextmanager
def merge_exchange() -> Iterator[None]:
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Merge the block's transfers into one op. It overlaps computation only if it is alone."""
    nodes = get_current_graph()._core.nodes
    start = len(nodes)
    with io_tiles(), in_sequence(False), merge_exchange():
        yield
    # `init` is a broadcast here, and `remote_load_` ends in an assignment.
    made = [node.op for node in nodes[start:] if node.op not in (BROADCAST, ASSIGN)]
    others = [op.name for op in made if op not in _TRANSFERS]
    if verify_overlap and others and len(made) > 1:
        raise RuntimeError(f"io_tile_exchange overlaps only transfers. Move {others} out of it.")
