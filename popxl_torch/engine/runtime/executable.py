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

from ..backends.cpu import default_backend
from ..backends.cpu.allocator import keep_freed_memory, release_freed_memory
from ..backends.cuda import cuda_backend
from ..backends.protocol import Backend, Capture
from ..comms.processes import Processes
from ..compiler.emit import emit
from ..compiler.layouts import Packing
from ..compiler.passes import compile_graph
from ..ir.graph import Graph
from ..ir.state import Buffer, Stream, Variable
from ..ops.control import REMOTE_LOAD, REMOTE_STORE, REPEAT
from ..ops.shaping import pad_flat
from . import profiling
from .conveyor import Conveyor
from .memory import HOST, BufferLocation
from .meter import Meter
from .pinning import PinnedLocation
from .storage import BufferStorage, StreamQueue

# Elements written between trims of the heap. After each, the next write faults its copies in anew.
_WORTH_TRIMMING = 1 << 23


@dataclass(frozen=True)
class Target:
    """Where and how a program runs. Strict mode keeps replicas apart, and writes on copies.

    That makes it a reference for the sharing, fusing and overwriting of fast mode.
    """

    strict: bool
    device: torch.device = HOST
    offload: Optional[BufferLocation] = None  # where remote buffers lie, if not on the device
    plain: bool = False  # whether fast mode does without kernels and captures

    @property
    def has_streams(self) -> bool:
        """Whether collectives and copies run beside the computing, as they can on a GPU."""
        return self.device != HOST and not self.plain


def backend_for(device: torch.device, plain: bool = False) -> Backend:
    """Return the device's kernels. `meta` stands for a GPU, to trace a program without one."""
    if plain or device.type not in ("cpu", "cuda", "meta"):
        return Backend()
    return default_backend() if device == HOST else cuda_backend(device)


@contextlib.contextmanager
def _gc_paused() -> Iterator[None]:
    """Pause the garbage collector, since compiling makes many objects and little garbage."""
    was_enabled = gc.isenabled()
    if was_enabled:  # Or another thread may have paused it, and be about to resume it.
        gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Executable:
    @_gc_paused()
    def __init__(
        self, main: Graph, variables: List[Variable], processes: Processes, target: Target
    ) -> None:
        self._processes, self._target = processes, target
        backend = None if target.strict else backend_for(target.device, target.plain)
        if not target.strict and target.device == HOST:
            keep_freed_memory()
        traits = target.device, target.offload is not None, target.has_streams
        compiled = compile_graph(main, variables, processes, backend, *traits)
        self.program, self._sharing = compiled.program, compiled.sharing
        steps = list(self.program.walk())
        #: The buffers that a run may change.
        self.changing = {step.attrs["buffer"] for step in steps if step.op is REMOTE_STORE}

        self._resources: Dict[Tuple[Any, int], Any] = {}
        resident = {variable.buffer for variable in variables if variable.value}
        if target.device != HOST:  # Or all of the cache would cross both ways for each token.
            resident |= compiled.caches
        self._conveyor: Optional[Conveyor] = None
        if target.has_streams and target.offload == BufferLocation(HOST):
            self._conveyor = Conveyor(target.device, self._largest_stage(variables))
        used = {step.attrs["buffer"] for step in steps if "buffer" in step.attrs}
        for buffer in used.union(variable.buffer for variable in variables):
            device = target.device if buffer in compiled.on_accelerator else HOST
            self._add_storage(buffer, device, buffer in resident, compiled.packed.get(buffer))
        for stream in {step.attrs["stream"] for step in steps if "stream" in step.attrs}:
            self._resources.update({(stream, r): StreamQueue(stream) for r in processes.local})
        for grouping in dict.fromkeys(step.attrs["group"] for step in steps if step.op.collective):
            processes.connect(grouping)
        self._captures: List[Capture] = []
        self._untrimmed = 0

        def capture(count_moves: Callable[[], int]) -> Capture:
            assert backend and backend.capture
            self._captures.append(backend.capture(count_moves))
            return self._captures[-1]

        parts = self._sharing, self._resources, processes, target.strict
        self._run = emit(self.program, *parts, capture=capture)

    def run(self, arrays: Mapping[Stream, np.ndarray]) -> None:
        """Run once. Each array is (transfers, local replicas, ...); outputs are filled in."""
        for stream, array in arrays.items():
            for index, replica in enumerate(self._processes.local):
                self._resources[stream, replica].start(array[:, index])
        if self._conveyor:
            self._conveyor.start_run()
        if profiling.active:
            meter, run = self._metered
            meter.start_run()
            run()
        else:
            self._run()

    def write(self, variable: Variable, data_of: Callable[[int], Tensor]) -> None:
        """Fill a variable, asking for one group's data at a time, and only if it is held here."""
        for capture in self._captures:  # or they would keep the old weights beside the new
            capture.discard()
        leaders = set(self._sharing[variable.buffer]).intersection(self._processes.local)
        for group in sorted({variable.grouping.assignment[replica] for replica in leaders}):
            data = data_of(group)
            for replica in leaders.intersection(variable.grouping.members(group)):
                piece = _slice_of(data, variable, replica)
                self._resources[variable.buffer, replica].write(variable.entry, piece)
            self._untrimmed += data.numel() if any(data.stride()) else 0
            if self._untrimmed >= _WORTH_TRIMMING:
                del data, piece
                self._untrimmed = 0
                release_freed_memory()

    def read(self, variable: Variable, replica: int) -> Tensor:
        """Return the variable as a replica sees it, joined from its shards. A run may change it.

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
        """Emit a second function that measures each step, so that ordinary runs pay nothing."""
        held = {
            storage: key[0]
            for key, storage in self._resources.items()
            if isinstance(storage, BufferStorage)
        }
        meter = Meter(self.program, held.values(), self._target.device)
        parts = self._sharing, self._resources, self._processes, self._target.strict
        return meter, emit(self.program, *parts, meter.measured)

    def _held(self, variable: Variable, replica: int) -> Tensor:
        return self._resources[variable.buffer, replica].read(variable.entry).cpu()

    def _largest_stage(self, variables: List[Variable]) -> int:
        """Return the most bytes of variables that one round of a loop loads."""
        sizes = {
            buffer: len({self._sharing[buffer][replica] for replica in self._processes.local})
            * math.prod(buffer.spec.shape)
            * buffer.spec.dtype.storage.itemsize
            for buffer in {variable.buffer for variable in variables}
        }
        rounds = (step.bodies[0].steps for step in self.program.walk() if step.op is REPEAT)
        loaded = ({s.attrs["buffer"] for s in steps if s.op is REMOTE_LOAD} for steps in rounds)
        return max((sum(sizes.get(buffer, 0) for buffer in each) for each in loaded), default=0)

    def _add_storage(
        self, buffer: Buffer, device: torch.device, is_resident: bool, packing: Optional[Packing]
    ) -> None:
        target = self._target
        location = (not is_resident and target.offload) or BufferLocation(device)
        conveyor = self._conveyor if device == target.device and not is_resident else None
        if conveyor and device.type == "cuda":
            location = PinnedLocation(HOST, gpu=device.index)
        for replica in self._processes.local:
            leader = self._sharing[buffer][replica]
            self._resources[buffer, replica] = (
                BufferStorage(buffer, device, location, target.strict, packing, conveyor)
                if leader == replica
                else self._resources[buffer, leader]
            )


def _slice_of(data: Tensor, variable: Variable, replica: int) -> Tensor:
    if variable.shards == 1:
        return data.reshape(variable.buffer.spec.shape)
    (size,) = variable.buffer.spec.shape
    if not any(data.stride()) and data.numel() == size * variable.shards:
        return data[(0,) * data.dim()].expand(size)
    padded = pad_flat(data, (size * variable.shards,))
    return padded.view(variable.shards, size)[variable.piece(replica)[1]]
