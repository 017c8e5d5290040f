"""Find the constant weights that only decoding reads, and give them a kernel's packed layout."""

from typing import Callable, Dict, List, NamedTuple, Set

from torch import Tensor

from ..backends.protocol import Backend, PackedWeight
from ..ir.state import Buffer
from ..ops.control import REMOTE_LOAD, REMOTE_STORE
from ..ops.products import MATMUL, PACKED_MATMUL
from ..ops.shaping import TRANSPOSE
from .lower import Chooser
from .program import Block, Register, Step

_MOST_ROWS = 64  # with more rows than this, arithmetic takes longer than reading


class Packing(NamedTuple):
    """How a buffer's entries are stored."""

    layout: Callable[[Tensor], PackedWeight]
    transposed: bool  # whether the products take the entries transposed

    def pack(self, entry: Tensor) -> PackedWeight:
        return self.layout(entry.T if self.transposed else entry)

    def unpack(self, packed: PackedWeight) -> Tensor:
        return packed.unpack().T if self.transposed else packed.unpack()


def pack_weights(program: Block, held: Set[Buffer], backend: Backend) -> Dict[Buffer, Packing]:
    """Pack each `held` buffer that is only multiplied, and by few rows at least once.

    A weight has one layout, so its products share the kernel that `lower` picks for the smallest.
    """
    readers: Dict[Register, List[Step]] = {}
    for step in program.walk():
        for register in step.inputs:
            readers.setdefault(register, []).append(step)
    returned = {register for block in program.blocks() for register in block.results}
    refused = {step.attrs["buffer"] for step in program.walk() if step.op is REMOTE_STORE}
    products: Dict[Buffer, Dict[Step, Register]] = {}
    transposed: Dict[Buffer, Set[bool]] = {}

    def follow(register: Register, load: Step, flipped: bool) -> None:
        buffer = load.attrs["buffer"]
        if register in returned:
            refused.add(buffer)
        for reader in readers.get(register, ()):
            if reader.op is TRANSPOSE and reader.attrs["order"] == (1, 0):
                follow(reader.outputs[0], load, not flipped)
            elif _multiplies_by(reader, register):
                products.setdefault(buffer, {})[reader] = load.outputs[0]
                transposed.setdefault(buffer, set()).add(flipped)
            else:
                refused.add(buffer)

    for step in program.walk():
        if step.op is REMOTE_LOAD:
            follow(step.outputs[0], step, flipped=False)

    packed, chooser = {}, Chooser(program, backend)
    for buffer in held & set(products) - refused:
        smallest = min(products[buffer], key=lambda product: product.inputs[0].spec.shape[0])
        if len(transposed[buffer]) > 1 or smallest.inputs[0].spec.shape[0] > _MOST_ROWS:
            continue
        kernel = chooser.fastest(Step(PACKED_MATMUL, smallest.inputs, smallest.outputs))
        if kernel and kernel.weight_layout:
            packed[buffer] = Packing(kernel.weight_layout, transposed[buffer].pop())
            for product, weight in products[buffer].items():
                product.op, product.attrs, product.inputs[1] = PACKED_MATMUL, {}, weight
                product.kernel = kernel
    return packed


def _multiplies_by(step: Step, weight: Register) -> bool:
    if step.op is not MATMUL or [r is weight for r in step.inputs[:2]] != [False, True]:
        return False
    specs = [register.spec for register in (*step.inputs[:2], *step.outputs)]
    return all(len(spec.shape) == 2 and spec.dtype is weight.spec.dtype for spec in specs)
