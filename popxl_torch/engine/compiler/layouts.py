"""Finds the weights that can be pre-packed for decoding."""

from typing import Dict, List, Set

from ..backends.cpu import packing
from ..ir.graph import Op
from ..ir.state import Buffer, Variable
from ..ops.control import REMOTE_LOAD, REMOTE_STORE
from ..ops.products import MATMUL
from ..ops.shaping import TRANSPOSE
from .program import Block, Register, Step

PACKED_MATMUL = Op("packed_matmul", lambda x, weight, bias=None: weight.multiply(x, bias))


def pack_weights(program: Block, variables: List[Variable]) -> Dict[Buffer, bool]:
    """Rewrite the products of constant weights that only ever meet a few rows at a time.

    Returns those weights' buffers, and for each whether the product takes it transposed.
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

    packed = {}
    for buffer in {variable.buffer for variable in variables} & set(products) - refused:
        rows = min(product.inputs[0].spec.shape[0] for product in products[buffer])
        if len(transposed[buffer]) == 1 and packing.pays(buffer.spec.dtype.storage, rows):
            packed[buffer] = transposed[buffer].pop()
            for product, weight in products[buffer].items():
                product.op, product.attrs, product.inputs[1] = PACKED_MATMUL, {}, weight
    return packed


def _multiplies_by(step: Step, weight: Register) -> bool:
    if step.op is not MATMUL or [r is weight for r in step.inputs[:2]] != [False, True]:
        return False
    specs = [register.spec for register in (*step.inputs[:2], *step.outputs)]
    return all(len(spec.shape) == 2 and spec.dtype is weight.spec.dtype for spec in specs)
