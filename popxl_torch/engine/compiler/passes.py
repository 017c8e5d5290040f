"""The compiler's passes, in order. `emit` then writes the function."""

from typing import Dict, List, NamedTuple, Optional, Set

import torch

from ..backends.protocol import Backend
from ..comms.processes import Processes
from ..ir.graph import Graph
from ..ir.state import Buffer, Variable
from . import rewrite
from .bundles import bundle_sums
from .capture import release_loops_with_copies
from .flatten import flatten
from .layouts import Packing, pack_weights
from .lower import lower
from .overlap import overlap
from .ownership import insert_copies
from .placement import place
from .program import Block
from .replicas import Sharing
from .specialise import specialise


class Compiled(NamedTuple):
    program: Block
    sharing: Sharing
    packed: Dict[Buffer, Packing]
    on_accelerator: Set[Buffer]


def compile_graph(
    main: Graph,
    variables: List[Variable],
    processes: Processes,
    backend: Optional[Backend],
    device: torch.device,
    offloads: bool,
) -> Compiled:
    """Without a backend, compile for strict mode: every step as written, in its plain form."""
    held = {variable.buffer for variable in variables}
    packed: Dict[Buffer, Packing] = {}
    on_accelerator: Set[Buffer] = set()
    program = flatten(main, variables)
    rewrite.drop_dead_steps(program, held)
    if backend is not None:
        rewrite.merge_reshapes(program)
        specialise(program, backend)
        rewrite.drop_dead_steps(program, held)
        rewrite.fuse(program)
        if not offloads:
            packed = pack_weights(program, held, backend)
        rewrite.drop_dead_steps(program, held)
        rewrite.hoist_invariants(program)
        bundle_sums(program, processes)
        lower(program, backend, _obstacle_to_capture(backend, processes, offloads))
        if device.type != "cpu":
            on_accelerator = place(program, held, device)
        overlap(program, processes)
    sharing = Sharing(program, variables, processes, share=backend is not None)
    insert_copies(program, sharing, in_place=backend is not None)
    release_loops_with_copies(program)
    return Compiled(program, sharing, packed, on_accelerator)


def _obstacle_to_capture(backend: Backend, processes: Processes, offloads: bool) -> str:
    if backend.capture is None:
        return "capture needs the C kernels, on a CPU"
    if offloads:
        return "remote buffers are offloaded"
    return "the replicas are spread over several processes" if processes.count > 1 else ""
