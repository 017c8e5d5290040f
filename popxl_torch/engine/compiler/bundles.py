"""Merge small all-reduces between processes, since a message costs far more than its bytes.

Sequence parallelism makes many: the gradient of every norm and bias is summed over the group.
"""

import math
from typing import Any, Dict, List, Set

from ..comms.processes import Processes
from ..ir.graph import Spec
from ..ops.collectives import OWN_CHUNK, SUM_BOTH_WAYS, SUM_FORWARDS
from ..ops.shaping import CONCAT, RESHAPE, SPLIT
from .program import Block, Register, Step

_MOST_BUNDLED = 1 << 16  # elements of one sum


def bundle_sums(program: Block, processes: Processes) -> None:
    if processes.count == 1:
        return
    # Those will be reduce-scatters.
    sliced = {step.inputs[0] for step in program.walk() if step.op is OWN_CHUNK}
    for block in program.blocks():
        queue = _Queue()
        for step in block.steps:
            if queue.is_needed_by(step):
                if (
                    step.op.run
                    and not (step.op.collective or step.op.has_effects)
                    and _is_small(step)
                ):
                    queue.defer(step)
                    continue
                queue.send()
            is_sum = step.op in (SUM_FORWARDS, SUM_BOTH_WAYS) and step.outputs[0] not in sliced
            if is_sum and _is_small(step) and processes.spans(step.attrs["group"]):
                queue.add_sum(step)
            else:
                queue.steps.append(step)
        queue.send()
        block.steps = queue.steps


class _Queue:
    """The all-reduces held back for merging, and the steps that depend on them."""

    def __init__(self) -> None:
        self.steps: List[Step] = []
        self._sums: Dict[Any, List[Step]] = {}
        self._followers: List[Step] = []
        self._awaited: Set[Register] = set()

    def is_needed_by(self, step: Step) -> bool:
        return bool(self._awaited) and not self._awaited.isdisjoint(step.reads())

    def add_sum(self, step: Step) -> None:
        self._sums.setdefault((step.attrs["group"], step.outputs[0].spec.dtype), []).append(step)
        self._awaited.update(step.outputs)

    def defer(self, step: Step) -> None:
        self._followers.append(step)
        self._awaited.update(step.outputs)

    def send(self) -> None:
        for sums in self._sums.values():
            self.steps += _merged(sums) if len(sums) > 1 else sums
        self.steps += self._followers
        self._sums, self._followers, self._awaited = {}, [], set()


def _merged(sums: List[Step]) -> List[Step]:
    first, dtype = sums[0], sums[0].outputs[0].spec.dtype
    sizes = [math.prod(step.outputs[0].spec.shape) for step in sums]
    terms, totals = ([Register(Spec((size,), dtype)) for size in sizes] for _ in range(2))
    joined, total = (Register(Spec((sum(sizes),), dtype)) for _ in range(2))
    return [
        *(_reshape(step.inputs[0], term) for step, term in zip(sums, terms)),
        Step(CONCAT, terms, [joined], {"axis": 0}),
        Step(first.op, [joined], [total], first.attrs, location=first.location),
        Step(SPLIT, [total], totals, {"sizes": sizes, "axis": 0}),
        *(_reshape(flat, step.outputs[0]) for step, flat in zip(sums, totals)),
    ]


def _reshape(source: Register, result: Register) -> Step:
    return Step(RESHAPE, [source], [result], {"shape": result.spec.shape})


def _is_small(step: Step) -> bool:
    return all(math.prod(r.spec.shape) <= _MOST_BUNDLED for r in (*step.inputs, *step.outputs))
