"""A compiled program, with the memory of all its replicas."""

import math
from typing import Any, Callable, Dict, List, Mapping, Tuple

import numpy as np
import torch
from torch import Tensor

from .compiler import emit, flatten, layouts, ownership, replicas, rewrite
from .graph import Graph
from .kernels.allocator import keep_freed_memory
from .ops.shaping import PAD_FLAT
from .state import Stream, Variable
from .storage import Queue, Slots


class Executable:
    """Strict mode runs the program as written: every replica apart, and every write on a copy.

    That makes it a reference for the sharing, fusing and overwriting of fast mode.
    """

    def __init__(
        self, main: Graph, variables: List[Variable], count: int, device: torch.device, strict: bool
    ) -> None:
        bound = {variable.buffer for variable in variables}
        program = flatten.flatten(main, variables)
        rewrite.drop_dead_steps(program, bound)
        packed = {}
        if not strict:
            rewrite.fuse(program)
            if device.type == "cpu":
                keep_freed_memory()
                packed = layouts.pack_weights(program, variables)
            rewrite.drop_dead_steps(program, bound)
        self._sharing = replicas.Sharing(program, variables, count, share=not strict)
        ownership.insert_copies(program, self._sharing, in_place=not strict)

        self._count = count
        self._resources: Dict[Tuple[Any, int], Any] = {}
        attrs = [step.attrs for step in program.walk()]
        for buffer in bound | {a["buffer"] for a in attrs if "buffer" in a}:
            leaders = self._sharing[buffer]
            slots = {at: Slots(buffer, device, strict, packed.get(buffer)) for at in set(leaders)}
            self._resources.update({(buffer, r): slots[at] for r, at in enumerate(leaders)})
        for stream in {a["stream"] for a in attrs if "stream" in a}:
            self._resources.update({(stream, r): Queue(stream, device) for r in range(count)})
        self.program = program
        self._run = emit.emit(program, self._sharing, self._resources, device)

    def run(self, arrays: Mapping[Stream, np.ndarray]) -> None:
        """Run once. Each stream's array is (transfers, replicas, ...); outputs are filled in."""
        for stream, array in arrays.items():
            for replica in range(self._count):
                self._resources[stream, replica].start(array[:, replica])
        self._run()

    def write(self, variable: Variable, data_of: Callable[[int], Tensor]) -> None:
        """Fill a variable, asking for one group's data at a time."""
        leaders = set(self._sharing[variable.buffer])
        for group in range(variable.grouping.count):
            data = data_of(group)
            for replica in leaders.intersection(variable.grouping.members(group)):
                piece = _slice_of(data, variable, replica)
                self._resources[variable.buffer, replica].write(variable.entry, piece)

    def read(self, variable: Variable, replica: int) -> Tensor:
        """The data as one replica and those that share it out hold it. A run may change it."""
        first = variable.grouping.position(replica) // variable.shards * variable.shards
        holders = variable.grouping.peers(replica)[first : first + variable.shards]
        pieces = [self._resources[variable.buffer, at].read(variable.entry) for at in holders]
        if variable.shards == 1:
            return pieces[0].reshape(variable.shape)
        return torch.cat(pieces)[: math.prod(variable.shape)].view(variable.shape)


def _slice_of(data: Tensor, variable: Variable, replica: int) -> Tensor:
    if variable.shards == 1:
        return data.reshape(variable.buffer.spec.shape)
    (size,) = variable.buffer.spec.shape
    if not any(data.stride()) and data.numel() == size * variable.shards:
        return data[(0,) * data.dim()].expand(size)
    assert PAD_FLAT.run
    padded = PAD_FLAT.run(data, (size * variable.shards,))
    return padded.view(variable.shards, size)[variable.piece(replica)[1]]
