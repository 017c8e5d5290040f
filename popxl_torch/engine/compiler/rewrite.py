"""Optimisations that change no result, except by rounding."""

import math
from collections import Counter
from typing import Dict, Optional, Set

from ..ir.dtypes import float32
from ..ir.state import Buffer
from ..ops import control
from ..ops.collectives import POSITION, SUM_BACKWARDS
from ..ops.elementwise import ADD
from ..ops.products import MATMUL, MATMUL_INTO, THIN
from ..ops.shaping import RESHAPE
from ..ops.updates import ACCUMULATE
from .program import Block, Register, Step

_MOST_HOISTED = 1 << 16  # elements


def drop_dead_steps(program: Block, read_by_host: Set[Buffer]) -> None:
    loaded = {step.attrs["buffer"] for step in program.walk() if step.op is control.REMOTE_LOAD}
    observed = loaded | read_by_host
    live: Set[Register] = set()

    def matters(step: Step) -> bool:
        if step.op is control.REMOTE_STORE:
            return step.attrs["buffer"] in observed
        is_transfer = step.op in (control.HOST_LOAD, control.HOST_STORE)
        return bool(
            step.bodies or is_transfer or step.op.has_effects or live.intersection(step.outputs)
        )

    def sweep(block: Block) -> None:
        live.update(block.results)
        kept = []
        for step in reversed(block.steps):
            if matters(step):
                kept.append(step)
                live.update(step.inputs)
                for body in step.bodies:
                    sweep(body)
        block.steps = kept[::-1]

    sweep(program)


def merge_reshapes(program: Block) -> None:
    """Replace each chain of reshapes with one, or with none if it ends where it began."""
    origins: Dict[Register, Register] = {}
    unchanged: Dict[Register, Register] = {}
    for step in program.walk():
        if step.op is RESHAPE:
            (operand,), (result,) = step.inputs, step.outputs
            step.inputs[0] = origins[result] = origins.get(operand, operand)
            if origins[result].spec == result.spec:
                unchanged[result] = origins[result]
    program.rename(unchanged)


def hoist_invariants(block: Block) -> None:
    """Move small loop-invariant steps, such as rotary look-ups, in front of their loop."""
    steps = []
    for step in block.steps:
        for body in step.bodies:
            hoist_invariants(body)
        if step.op is control.REPEAT and step.attrs["count"]:
            (body,) = step.bodies
            varying, kept = set(body.parameters), []
            for inner in body.steps:
                is_pure = (inner.op.run and not inner.op.has_effects) or inner.op is POSITION
                is_small = all(math.prod(r.spec.shape) <= _MOST_HOISTED for r in inner.outputs)
                if is_pure and is_small and varying.isdisjoint(inner.inputs):
                    steps.append(inner)
                else:
                    varying.update(inner.outputs)
                    kept.append(inner)
            body.steps = kept
        steps.append(step)
    block.steps = steps


def fuse(program: Block) -> None:
    """Fold bias additions and gradient accumulations into the products before them."""
    sources: Dict[Register, Register] = {}
    for step in program.walk():
        if step.op.run is SUM_BACKWARDS.run:
            sources[step.outputs[0]] = sources.get(step.inputs[0], step.inputs[0])
    program.rename(sources)
    uses = Counter(register for step in program.walk() for register in step.inputs)
    uses.update(register for block in program.blocks() for register in block.results)
    for block in program.blocks():
        _fuse_block(block, uses)


def _fuse_block(block: Block, uses: Dict[Register, int]) -> None:
    places = {register: i for i, step in enumerate(block.steps) for register in step.outputs}
    absorbed = set()

    def sole_source(register: Register, other: Register) -> Optional[Step]:
        """Return the step that makes `register` for this use alone, if `other` precedes it."""
        place = places.get(register, -1)
        if uses[register] > 1 or place <= places.get(other, -1):
            return None
        source = block.steps[place]
        return source if source.outputs[0] is register else None

    def is_low_rank(term: Register) -> bool:
        """Return whether this is a low-rank product with one use, cheaper to add than to store."""
        if uses[term] > 1 or term not in places or not _is_plain_matmul(block.steps[places[term]]):
            return False
        narrow = block.steps[places[term]].inputs[0]
        is_product = narrow in places and block.steps[places[narrow]].op is MATMUL
        rows, depth = narrow.spec.shape
        return (
            is_product and narrow.spec.dtype is term.spec.dtype is float32 and depth <= THIN < rows
        )

    for step in block.steps:
        is_plain_sum = step.op is ADD and step.inputs[0].spec == step.inputs[1].spec
        if is_plain_sum and any(map(is_low_rank, step.inputs)):
            total, term = sorted(step.inputs, key=is_low_rank)
            maker = block.steps[places[term]]
            step.op = MATMUL_INTO
            step.inputs = [total, *maker.inputs]
            absorbed.add(maker)
            continue
        if step.op is ADD:
            product, bias = step.inputs
            source = sole_source(product, bias)
            is_row = bias.spec.shape == product.spec.shape[1:]
            if not (source and is_row and _is_plain_matmul(source)):
                continue
            source.inputs.append(bias)
        elif step.op is ACCUMULATE:
            total, term = step.inputs
            source = sole_source(term, total)
            if source is None or source.op.accumulating is None:
                continue
            if source.op is MATMUL and not _is_plain_matmul(source):
                continue
            source.attrs = {} if source.op is MATMUL else source.attrs
            source.op = source.op.accumulating
            source.inputs.insert(0, total)
        else:
            continue
        places[step.outputs[0]] = places[source.outputs[0]]
        source.outputs[0] = step.outputs[0]
        absorbed.add(step)
    block.steps = [step for step in block.steps if step not in absorbed]


def _is_plain_matmul(step: Step) -> bool:
    return step.op is MATMUL and [len(r.spec.shape) for r in step.inputs] == [2, 2]
