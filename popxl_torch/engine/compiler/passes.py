"""The compiler's passes, in order. `emit` then writes the function."""

from typing import Dict, List, NamedTuple, Optional, Set

import torch

from ..backends.protocol import Backend
from ..comms.processes import Processes
from ..ir.graph import Graph
from ..ir.state import Buffer, Variable
from ..ops.cache import WRITE_PAGES
from ..ops.control import REMOTE_LOAD
from . import rewrite
from .bundles import bundle_sums
from .capture import NOT_DECODING, choose_for_accelerator, release_loops_with_copies
from .flatten import flatten
from .layouts import Packing, pack_weights
from .lower import lower
from .overlap import find_zeros, overlap
from .ownership import insert_copies
from .placement import place
from .program import Block
from .replicas import Sharing
from .schedule import schedule
from .specialise import specialise


class Compiled(NamedTuple):
    program: Block
    sharing: Sharing
    packed: Dict[Buffer, Packing]
    on_accelerator: Set[Buffer]
    caches: Set[Buffer]  # The buffers that hold pages of keys or values.


def compile_graph(
    main: Graph,
    variables: List[Variable],
    processes: Processes,
    backend: Optional[Backend],
    device: torch.device,
    offloads: bool,
    has_streams: bool,
) -> Compiled:
    """Without a backend, compile for strict mode: every step as written, in its plain form.

    A device that `has_streams` communicates while it computes, and captures whatever it runs.
    """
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
        obstacle = _obstacle_to_capture(backend, offloads)
        lower(program, backend, obstacle or _obstacle_to_replay(processes, has_streams))
        zeros = find_zeros(program) if processes.count > 1 else set()
        if device.type != "cpu":
            on_accelerator = place(program, held, device)
        overlap(program, processes, zeros)
        if has_streams:
            if not obstacle:
                choose_for_accelerator(program)
            schedule(program, processes)
    sharing = Sharing(program, variables, processes, share=backend is not None)
    insert_copies(program, sharing, in_place=backend is not None)
    release_loops_with_copies(program)
    return Compiled(program, sharing, packed, on_accelerator, _caches(program))


def _obstacle_to_capture(backend: Backend, offloads: bool) -> str:
    if backend.capture is None:
        return "capture needs the C kernels or a GPU, and not the plain forms"
    return "remote buffers are offloaded" if offloads else ""


def _obstacle_to_replay(processes: Processes, has_streams: bool) -> str:
    if has_streams:
        return NOT_DECODING  # until the placed program shows otherwise
    return "the replicas are spread over several processes" if processes.count > 1 else ""


def _caches(program: Block) -> Set[Buffer]:
    written = {r for step in program.walk() if step.op is WRITE_PAGES for r in step.inputs[:2]}
    loads = (step for step in program.walk() if step.op is REMOTE_LOAD)
    return {step.attrs["buffer"] for step in loads if step.outputs[0] in written}
