"""Turn sliced all-reduces into reduce-scatters, and overlap collectives with matmuls.

Between processes, an all-reduce of which each replica keeps only its chunk is a reduce-scatter.
Where the chunks lie along an axis of their own, the products before it are computed a chunk at a
time, and so is the first product after an all-gather. In one process there is nothing to hide.
"""

import math
from collections import Counter
from dataclasses import replace
from typing import Dict, List, Optional, Set, Tuple

from ..comms import chunked
from ..comms.processes import Processes
from ..ir.graph import Op
from ..ops.collectives import ALL_GATHER, ALL_REDUCE, OWN_CHUNK, SUM_BOTH_WAYS, SUM_FORWARDS
from ..ops.elementwise import ADD
from ..ops.products import MATMUL
from ..ops.shaping import (
    BROADCAST,
    CONCAT,
    PAD_FLAT,
    RESHAPE,
    SLICE,
    SPLIT,
    TRANSPOSE,
    UPDATE_SLICE,
)
from .program import Block, Register, Step


def find_zeros(program: Block) -> Set[Register]:
    """Ask before placement, while the constants are on the host."""
    return {step.outputs[0] for step in program.walk() if _makes_zeros(step)}


def overlap(program: Block, processes: Processes, zeros: Set[Register]) -> None:
    """Rewrite the collectives. Earlier rewrites assume tensors, which some new results are not."""
    if processes.count == 1:
        return
    uses = Counter(register for step in program.walk() for register in step.inputs)
    uses.update(register for block in program.blocks() for register in block.results)
    for block in program.blocks():
        _Scatters(block, uses, zeros).rewrite(processes)
        _Gathers(block).rewrite(processes)


class _Scatters:
    def __init__(self, block: Block, uses: Dict[Register, int], zeros: Set[Register]) -> None:
        self._block, self._zeros = block, zeros
        #: The steps whose one result has one reader, which may therefore absorb them.
        self._sources = {
            step.outputs[0]: step
            for step in block.steps
            if len(step.outputs) == 1 and uses[step.outputs[0]] == 1
        }
        self._replaced: Dict[Step, List[Step]] = {}

    def rewrite(self, processes: Processes) -> None:
        for step in self._block.steps:
            if _crosses(step, OWN_CHUNK, processes):
                self._scatter(step)
        self._block.steps = [new for s in self._block.steps for new in self._replaced.get(s, [s])]

    def _scatter(self, own: Step) -> None:
        padding = self._source(own.inputs[0], PAD_FLAT)
        summed = padding.inputs[0] if padding else own.inputs[0]
        total = self._source(summed, SUM_FORWARDS, SUM_BOTH_WAYS, ALL_REDUCE)
        group, share = own.attrs["group"], own.outputs[0].spec
        if not total or total.attrs["group"] != group or total.attrs.get("how", "add") != "add":
            return
        if not share.dtype.is_floating_point:
            return
        chunk = math.prod(share.shape)
        products: List[Step] = []
        plain = total.inputs
        if _has_own_axis(own.outputs[0]):
            products, plain = self._terms(total.inputs[0], chunk)
        term, chunks = Register(summed.spec), Register(summed.spec)
        pairs = [operand for product in products for operand in product.inputs]
        made = {"matmuls": [product.run for product in products], "to": share.dtype}
        scattered = {"group": group, "chunk": chunk, "to": share.dtype}
        self._replaced[total] = [
            Step(chunked.TERM, pairs + plain, [term], made, location=total.location),
            Step(chunked.REDUCE_SCATTER, [term], [chunks], scattered, location=total.location),
        ]
        if padding:
            self._replaced[padding] = []
        own.op, own.inputs[0], own.attrs = chunked.SCATTERED, chunks, {"shape": share.shape}

    def _terms(self, register: Register, chunk: int) -> Tuple[List[Step], List[Register]]:
        """Return the products, and the other tensors, whose flat sum this is."""
        step = self._source(register, MATMUL, ADD, RESHAPE, CONCAT, UPDATE_SLICE)
        if step is None:
            return [], [register]
        if _is_product(step) and len(step.inputs) == 2 and not chunk % register.spec.shape[1]:
            self._replaced[step] = []
            return [step], []
        if step.op is ADD and all(r.spec == register.spec for r in step.inputs):
            parts = step.inputs
        elif step.op is RESHAPE or (
            step.op is CONCAT and not step.attrs["axis"] and self._zeros.issuperset(step.inputs[1:])
        ):
            parts = step.inputs[:1]
        elif step.op is UPDATE_SLICE and step.inputs[0] in self._zeros and _is_leading_slice(step):
            parts = step.inputs[1:]  # A slice's gradient pads with zeros too.
        else:
            return [], [register]
        self._replaced[step] = []
        products, plain = zip(*(self._terms(part, chunk) for part in parts))
        return [s for each in products for s in each], [r for each in plain for r in each]

    def _source(self, register: Register, *ops: Op) -> Optional[Step]:
        step = self._sources.get(register)
        return step if step and step.op in ops else None


class _Gathers:
    """Starts each all-gather early, and delays the wait, and any views, until it is read."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._steps: List[Step] = []
        self._deferred: Dict[Register, Step] = {}
        #: For the leading elements of a gather that nothing has waited for, the step that began it.
        self._in_flight: Dict[Register, Step] = {}

    def rewrite(self, processes: Processes) -> None:
        for step in self._block.steps:
            first = step.inputs[0] if step.inputs else None
            if _crosses(step, ALL_GATHER, processes) and _has_own_axis(step.inputs[0]):
                self._start(step)
                continue
            if step.op in (RESHAPE, SLICE, SPLIT, TRANSPOSE) and first in self._deferred:
                self._deferred.update(dict.fromkeys(step.outputs, step))
                if first in self._in_flight and _keeps_leading_elements(step):
                    self._in_flight[step.outputs[0]] = self._in_flight[first]
                continue
            if first in self._in_flight and _is_product(step):
                self._multiply_in_chunks(step)
            self._add(step)
        for result in self._block.results:
            self._provide(result)
        self._block.steps = self._steps

    def _start(self, gather: Step) -> None:
        (share,), (whole,) = gather.inputs, gather.outputs
        self._provide(share)
        attrs, started = {"group": gather.attrs["group"]}, Register(whole.spec)
        start = Step(chunked.START_GATHER, [share], [started], attrs, location=gather.location)
        # A share that was saved for the backward pass can travel during the product before.
        place = len(self._steps)
        while place and share not in self._steps[place - 1].outputs:
            place -= 1
            if self._steps[place].op.name.startswith(MATMUL.name):
                break
        self._steps.insert(place, start)
        self._deferred[whole] = Step(
            chunked.GATHERED, [started], [whole], {"shape": whole.spec.shape}
        )
        self._in_flight[whole] = start

    def _multiply_in_chunks(self, product: Step) -> None:
        start, (rows, width) = self._in_flight[product.inputs[0]], product.inputs[0].spec.shape
        if not math.prod(start.inputs[0].spec.shape) % width:
            product.attrs = {**product.attrs, "rows": rows, "matmul": product.run}
            product.op, product.inputs[0] = chunked.PRODUCT_AS_GATHERED, start.outputs[0]
            if product.kernel:  # The profile still names it.
                product.kernel = replace(
                    product.kernel, op=product.op, run=chunked.multiply_gathered
                )

    def _add(self, step: Step) -> None:
        if self._deferred:
            inner = [r for body in step.bodies for block in body.blocks() for r in block.results]
            for register in [r for each in step.walk() for r in each.inputs] + inner:
                self._provide(register)  # in an order on which all processes agree
        self._steps.append(step)
        if step.op in (chunked.GATHERED, chunked.PRODUCT_AS_GATHERED):
            arrived = step.inputs[0]
            self._in_flight = {r: s for r, s in self._in_flight.items() if arrived not in s.outputs}

    def _provide(self, register: Register) -> None:
        step = self._deferred.get(register)
        if step:
            for output in step.outputs:
                del self._deferred[output]
            self._add(step)


def _crosses(step: Step, op: Op, processes: Processes) -> bool:
    return step.op is op and not step.attrs["axis"] and processes.spans(step.attrs["group"])


def _has_own_axis(chunk: Register) -> bool:
    return len(chunk.spec.shape) > 2 and chunk.spec.shape[0] == 1


def _is_product(step: Step) -> bool:
    return step.op is MATMUL and [len(r.spec.shape) for r in step.inputs[:2]] == [2, 2]


def _makes_zeros(step: Step) -> bool:
    constant = step.inputs[0].constant if step.op is BROADCAST else None
    return constant is not None and not constant.any()


def _is_leading_slice(step: Step) -> bool:
    """Return whether the step's ranges are the first elements of its first operand, taken flat."""
    (kept, *others), shape = step.attrs["ranges"], step.inputs[0].spec.shape
    are_whole = all(other == range(size) for other, size in zip(others, shape[1:]))
    return are_whole and kept == range(len(kept))


def _keeps_leading_elements(view: Step) -> bool:
    if view.op is SLICE:
        return _is_leading_slice(view)
    return view.op is RESHAPE or (view.op is SPLIT and not view.attrs["axis"])
