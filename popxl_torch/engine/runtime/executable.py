"""A compiled program, with the memory of this process's replicas."""

import contextlib
import functools
import gc
import math
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterator, List, Mapping, Optional, Tuple

import numpy as np
import torch
from torch import Tensor

from ..backends.cpu.allocator import keep_freed_memory, release_freed_memory
from ..comms.processes import Processes
from ..compiler import (
    bundles,
    emit,
    flatten,
    layouts,
    overlap,
    ownership,
    placement,
    replicas,
    rewrite,
    simplify,
)
from ..ir.graph import Graph
from ..ir.state import Buffer, Stream, Variable
from ..ops.control import REMOTE_STORE
from ..ops.shaping import PAD_FLAT
from . import profiling
from .memory import HOST, BufferLocation
from .meter import Meter
from .storage import BufferStorage, Moves, Queue

_WORTH_TRIMMING = 1 << 18  # elements


@dataclass(frozen=True)
class Target:
    """Strict mode runs the program as written: every replica apart, and every write on a copy.

    That makes it a reference for the sharing, fusing and overwriting of fast mode.
    """

    strict: bool
    device: torch.device = HOST
    offload: Optional[BufferLocation] = None  # where remote buffers lie, if not on the device


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes many objects and little garbage, which Python would look for repeatedly."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Executable:
    @_without_collections()
    def __init__(
        self, main: Graph, variables: List[Variable], processes: Processes, target: Target
    ) -> None:
        self._processes, self._target, self._moves = processes, target, Moves()
        bound = {variable.buffer for variable in variables}
        self.program = program = flatten.flatten(main, variables)
        rewrite.drop_dead_steps(program, bound)
        packed: Dict[Buffer, bool] = {}
        if not target.strict:
            simplify.simplify(program)
            rewrite.drop_dead_steps(program, bound)
            rewrite.fuse(program)
            if target.device == HOST:
                keep_freed_memory()
                packed = {} if target.offload else layouts.pack_weights(program, variables)
            rewrite.drop_dead_steps(program, bound)
            rewrite.hoist_invariants(program)
            bundles.bundle_sums(program, processes)
        remote = set() if target.device == HOST else placement.place(program, bound, target.device)
        if not target.strict:
            overlap.overlap(program, processes)
        self._sharing = replicas.Sharing(program, variables, processes, share=not target.strict)
        ownership.insert_copies(program, self._sharing, in_place=not target.strict)

        attrs = [step.attrs for step in program.walk()]
        #: The buffers that a run may change.
        self.changing = {s.attrs["buffer"] for s in program.walk() if s.op is REMOTE_STORE}
        resident = {variable.buffer for variable in variables if variable.value}
        self._resources: Dict[Tuple[Any, int], Any] = {}
        for buffer in bound | {a["buffer"] for a in attrs if "buffer" in a}:
            device = target.device if buffer in remote else HOST
            home = (
                BufferLocation(device)
                if buffer in resident
                else target.offload or BufferLocation(device)
            )
            self._add_slots(buffer, device, home, packed.get(buffer))
        for stream in {a["stream"] for a in attrs if "stream" in a}:
            self._resources.update({(stream, r): Queue(stream) for r in processes.local})
        for grouping in dict.fromkeys(s.attrs["group"] for s in program.walk() if s.op.collective):
            processes.connect(grouping)
        is_plain = target.device == HOST and not (target.strict or target.offload)
        moves = self._moves if is_plain and processes.count == 1 else None
        self._run = emit.emit(
            program, self._sharing, self._resources, processes, target.strict, moves=moves
        )

    def run(self, arrays: Mapping[Stream, np.ndarray]) -> None:
        """Run once. Each array is (transfers, local replicas, ...); outputs are filled in."""
        for stream, array in arrays.items():
            for index, replica in enumerate(self._processes.local):
                self._resources[stream, replica].start(array[:, index])
        if profiling.active:
            meter, run = self._metered
            meter.start_run()
            run()
        else:
            self._run()

    def write(self, variable: Variable, data_of: Callable[[int], Tensor]) -> None:
        """Fill a variable, asking for one group's data at a time, and only if it is held here."""
        leaders = set(self._sharing[variable.buffer]).intersection(self._processes.local)
        for group in sorted({variable.grouping.assignment[replica] for replica in leaders}):
            data = data_of(group)
            for replica in leaders.intersection(variable.grouping.members(group)):
                piece = _slice_of(data, variable, replica)
                self._resources[variable.buffer, replica].write(variable.entry, piece)
            if any(data.stride()) and data.numel() >= _WORTH_TRIMMING:
                del data, piece
                release_freed_memory()

    def read(self, variable: Variable, replica: int) -> Tensor:
        """The data as one replica and those that share it out hold it. A run may change it.

        All processes must read together.
        """
        first = variable.grouping.position(replica) // variable.shards * variable.shards
        blank = functools.partial(BufferLocation(HOST).empty, variable.buffer.spec)
        pieces = [
            self._processes.fetch(holder, functools.partial(self._held, variable, holder), blank)
            for holder in variable.grouping.peers(replica)[first : first + variable.shards]
        ]
        if variable.shards == 1:
            return pieces[0].reshape(variable.shape)
        return torch.cat(pieces)[: math.prod(variable.shape)].view(variable.shape)

    @functools.cached_property
    def _metered(self) -> Tuple[Meter, Callable[[], None]]:
        """A second function over the same memory, so that the first pays nothing for profiles."""
        held = {
            slots: key[0]
            for key, slots in self._resources.items()
            if isinstance(slots, BufferStorage)
        }
        meter = Meter(self.program, held.values(), self._target.device)
        parts = self._sharing, self._resources, self._processes, self._target.strict
        return meter, emit.emit(self.program, *parts, meter.measured)

    def _held(self, variable: Variable, replica: int) -> Tensor:
        return self._resources[variable.buffer, replica].read(variable.entry).cpu()

    def _add_slots(
        self, buffer: Buffer, device: torch.device, home: BufferLocation, transposed: Optional[bool]
    ) -> None:
        for replica in self._processes.local:
            leader = self._sharing[buffer][replica]
            self._resources[buffer, replica] = (
                BufferStorage(buffer, device, home, self._target.strict, transposed, self._moves)
                if leader == replica
                else self._resources[buffer, leader]
            )


def _slice_of(data: Tensor, variable: Variable, replica: int) -> Tensor:
    if variable.shards == 1:
        return data.reshape(variable.buffer.spec.shape)
    (size,) = variable.buffer.spec.shape
    if not any(data.stride()) and data.numel() == size * variable.shards:
        return data[(0,) * data.dim()].expand(size)
    assert PAD_FLAT.run
    padded = PAD_FLAT.run(data, (size * variable.shards,))
    return padded.view(variable.shards, size)[variable.piece(replica)[1]]
