"""On an accelerator, start each collective as soon as its operand exists, and wait at its reader.

So the gradient of a block's input is summed while that of its weight is computed, a block's sliced
weights are gathered while the first are in use, and their gradients leave as they are finished.
"""

from typing import Dict, List, Optional, Tuple

from ..comms import chunked, started
from ..comms.processes import Processes
from ..ir.graph import Op, Result
from ..ir.state import Buffer
from ..ops.collectives import ALL_GATHER, ALL_REDUCE, POSITION
from ..ops.control import REMOTE_LOAD, REMOTE_STORE
from ..ops.elementwise import ADD, CAST
from ..ops.shaping import CONCAT
from .program import Block, Register, Step

_STARTS = (started.START_REDUCE, started.START_GATHER, started.START_SCATTER)
_LIGHT = (ADD, CAST, CONCAT, POSITION, REMOTE_LOAD)


def schedule(program: Block, processes: Processes) -> None:
    if processes.count == 1:
        return
    captured = {step.bodies[0] for step in program.walk() if step.is_captured}
    for block in program.blocks():
        if block in captured:  # A recording is cut at each collective, so it can hide none.
            for step in block.steps:
                step.op = started.REDUCE if _is_reduction(step, processes) else step.op
        else:
            block.steps = _starts_first(_waits_last(_split(block.steps, processes)))


def _split(steps: List[Step], processes: Processes) -> List[Step]:
    """Replace each collective that can run in the background with a start and a wait."""
    makers = {output: step for step in steps for output in step.outputs}
    replaced: Dict[Step, List[Step]] = {}

    def halves(op: Op, first: Step, operand: Register, last: Step, **attrs: object) -> None:
        handle, where = Register(last.outputs[0].spec), (first.location, first.graphs)
        attrs["group"] = first.attrs["group"]
        replaced[first] = [
            Step(op, [operand], [handle], attrs, [], *where),
            Step(started.WAIT, [handle], last.outputs, {}, [], *where),
        ]

    for step in steps:
        if _is_reduction(step, processes):
            halves(started.START_REDUCE, step, step.inputs[0], step, **step.attrs)
        elif step.op is ALL_GATHER and _has_one_member_in_each(step, processes):
            halves(started.START_GATHER, step, step.inputs[0], step, **step.attrs)
        elif step.op is chunked.SCATTERED and step.inputs[0] in makers:
            scatter = makers[step.inputs[0]]
            term = makers[scatter.inputs[0]]
            # One that has absorbed products already overlaps with them.
            if len(term.inputs) == 1 and _has_one_member_in_each(scatter, processes):
                halves(started.START_SCATTER, scatter, term.inputs[0], step, **step.attrs)
                replaced[term] = replaced[step] = []
    return [new for step in steps for new in replaced.get(step, [step])]


def _is_reduction(step: Step, processes: Processes) -> bool:
    return (
        step.op.collective
        and step.op.name.startswith(ALL_REDUCE.name)
        and step.attrs.get("how", "add") in started.REDUCTIONS
        and step.inputs[0].spec.dtype.is_floating_point
        and all(len(set(owners)) > 1 for owners in processes.owners(step.attrs["group"]))
    )


def _has_one_member_in_each(step: Step, processes: Processes) -> bool:
    groups = processes.owners(step.attrs["group"])
    is_spread = all(len(set(owners)) == len(owners) > 1 for owners in groups)
    return is_spread and step.inputs[0].spec.dtype.is_floating_point


def _waits_last(steps: List[Step]) -> List[Step]:
    """Move each wait, and the views of its result, to just before the first step that needs it."""
    ordered: List[Step] = []
    held: Dict[Register, Step] = {}

    def add(step: Step) -> None:
        reads = step.reads() if held else set()
        for register in [register for register in held if register in reads]:
            release(register)
        ordered.append(step)

    def release(register: Register) -> None:
        if step := held.get(register):
            for output in step.outputs:
                del held[output]
            add(step)

    for step in steps:
        if step.op is started.WAIT or (_is_view(step) and step.inputs[0] in held):
            held.update(dict.fromkeys(step.outputs, step))
        else:
            add(step)
    for register in list(held):
        release(register)
    return ordered


def _starts_first(steps: List[Step]) -> List[Step]:
    """Move each start, with the light steps that lead to it, to just after its last heavy one.

    None passes a loop or a branch, through which it would hold memory. Of those that then start
    together, the one that is awaited first goes first.
    """
    places = {output: place for place, step in enumerate(steps) for output in step.outputs}
    earliest: List[int] = []  # for each step, the place of the last one that it must follow
    stores: Dict[Optional[Buffer], int] = {}
    barrier = -1
    for place, step in enumerate(steps):
        sources = [places[register] for register in step.inputs if register in places]
        bounds = [earliest[source] if _is_light(steps[source]) else source for source in sources]
        earliest.append(max(barrier, stores.get(step.attrs.get("buffer"), -1), *bounds))
        barrier = place if step.bodies else barrier
        if step.op is REMOTE_STORE:
            stores[step.attrs["buffer"]] = place

    waits = {step.inputs[0]: place for place, step in enumerate(steps) if step.op is started.WAIT}
    turns: List[Tuple[int, int]] = [(place, -1) for place in range(len(steps))]
    for place, step in reversed(list(enumerate(steps))):
        if step.op in _STARTS:
            turns[place] = earliest[place], waits[step.outputs[0]]
        for source in (places[register] for register in step.inputs if register in places):
            turns[source] = min(turns[source], turns[place])
    return [steps[place] for place in sorted(range(len(steps)), key=turns.__getitem__)]


def _is_view(step: Step) -> bool:
    return step.op.result is not Result.FRESH and not step.op.collective


def _is_light(step: Step) -> bool:
    return step.op in _LIGHT or (_is_view(step) and step.op is not chunked.GATHERED)
