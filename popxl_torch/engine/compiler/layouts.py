"""Find the constant weights that only decoding reads, and give them a kernel's packed layout."""

from typing import Callable, Dict, Iterator, List, NamedTuple, Optional, Set, Tuple

import torch
from torch import Tensor

from ..backends.protocol import Backend, Kernel, PackedWeight
from ..ir.state import Buffer
from ..ops.control import REMOTE_LOAD, REMOTE_STORE
from ..ops.indexing import GATHER
from ..ops.products import MATMUL, PACKED_MATMUL
from ..ops.shaping import TRANSPOSE
from .lower import Chooser
from .program import Block, Register, Step

_MOST_ROWS = 64  # with more rows than this, arithmetic takes longer than reading


class Packing(NamedTuple):
    """How a buffer's entries are stored."""

    layout: Callable[[Tensor], PackedWeight]
    transposed: bool  # whether the kernel takes the entries transposed
    dtype: torch.dtype
    widens: bool

    def pack(self, entry: Tensor) -> PackedWeight:
        is_half = entry.dtype in (torch.bfloat16, torch.float16)
        if not (self.widens and is_half and self.dtype is torch.float32):
            entry = entry.to(self.dtype)
        return self.layout(entry.T if self.transposed else entry)

    def unpack(self, packed: PackedWeight) -> Tensor:
        return (packed.unpack().T if self.transposed else packed.unpack()).to(self.dtype)


class _Use(NamedTuple):
    """A step that reads a buffer's entry."""

    step: Step
    operand: int
    loaded: Register
    transposed: bool


def pack_weights(program: Block, held: Set[Buffer], backend: Backend) -> Dict[Buffer, Packing]:
    """Pack each `held` buffer that is only looked up, or multiplied and by few rows at least once.

    A weight has one layout, so its steps share the kernel that `lower` picks for the smallest. A
    step that takes several weights has all of them packed, or none.
    """
    uses, chooser = _uses(program, held), Chooser(program, backend)
    kernels = {buffer: _kernel_for(own, chooser) for buffer, own in uses.items()}
    buffers = {(use.step, use.operand): buffer for buffer, own in uses.items() for use in own}
    packed: Dict[Buffer, Packing] = {}
    for buffer, kernel in kernels.items():
        if not (kernel and kernel.weight_layout):
            continue
        sets = {tuple(buffers.get((use.step, n)) for n in kernel.weights) for use in uses[buffer]}
        steps = {use.step for use in uses[buffer]}
        if all(
            b and kernels[b] and {use.step for use in uses[b]} == steps for s in sets for b in s
        ):
            transposed, dtype = uses[buffer][0].transposed, buffer.spec.dtype.storage
            packed[buffer] = Packing(kernel.weight_layout, transposed, dtype, kernel.widens)
    for buffer in packed:
        for step, operand, loaded, _ in uses[buffer]:
            step.inputs[operand], step.kernel = loaded, kernels[buffer]
            if step.op is MATMUL:
                step.op, step.attrs = PACKED_MATMUL, {}
    return packed


def _uses(program: Block, held: Set[Buffer]) -> Dict[Buffer, List[_Use]]:
    """Find all that read each buffer whose entries are neither stored nor returned by a block."""
    readers: Dict[Register, List[Tuple[Step, int]]] = {}
    for step in program.walk():
        for operand, register in enumerate(step.inputs):
            readers.setdefault(register, []).append((step, operand))
    returned = {register for block in program.blocks() for register in block.results}
    refused = {step.attrs["buffer"] for step in program.walk() if step.op is REMOTE_STORE}

    def follow(register: Register, load: Step, transposed: bool) -> Iterator[_Use]:
        if register in returned:
            refused.add(load.attrs["buffer"])
        for reader, operand in readers.get(register, ()):
            if reader.op is TRANSPOSE and reader.attrs["order"] == (1, 0):
                yield from follow(reader.outputs[0], load, not transposed)
            else:
                yield _Use(reader, operand, load.outputs[0], transposed)

    uses: Dict[Buffer, List[_Use]] = {}
    for step in program.walk():
        if step.op is REMOTE_LOAD and step.attrs["buffer"] in held:
            uses.setdefault(step.attrs["buffer"], []).extend(follow(step.outputs[0], step, False))
    return {buffer: own for buffer, own in uses.items() if own and buffer not in refused}


def _kernel_for(uses: List[_Use], chooser: Chooser) -> Optional[Kernel]:
    """Return the kernel that packs a buffer, if all its uses are alike and there is one."""
    if len({(use.step.op, use.operand, use.transposed) for use in uses}) > 1:
        return None
    steps = [use.step for use in uses]
    if steps[0].op is MATMUL and not all(map(_has_matrices_of_one_type, steps)):
        return None
    smallest = min(steps, key=lambda step: step.inputs[0].spec.shape[:1])
    if smallest.op is not GATHER and smallest.inputs[0].spec.shape[:1] > (_MOST_ROWS,):
        return None
    if smallest.op is MATMUL:
        smallest = Step(PACKED_MATMUL, smallest.inputs, smallest.outputs)
    kernel = chooser.fastest(smallest, packs=True)
    return kernel if kernel and uses[0].operand in kernel.weights else None


def _has_matrices_of_one_type(product: Step) -> bool:
    specs = [register.spec for register in (*product.inputs[:2], *product.outputs)]
    return all(len(spec.shape) == 2 and spec.dtype is specs[0].dtype for spec in specs)
