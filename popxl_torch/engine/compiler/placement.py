"""Place values on the accelerator, but keep small ones from streams and constants on the host.

Offsets, conditions, seeds and positions steer the program. Reading one from the device would wait
for all the work before it.
"""

import math
from typing import Callable, Dict, Iterable, List, Optional, Set, Union

import torch

from ..ir.graph import Op, Result
from ..ir.state import Buffer
from ..ops import control
from ..ops.indexing import GATHER
from .program import Block, Register, Step


def _look_up(table: torch.Tensor, index: torch.Tensor, axis: int, outside: float) -> torch.Tensor:
    if 0 <= int(index) < table.shape[axis]:
        return table.select(axis, int(index))
    return table.new_full(table.shape[:axis] + table.shape[axis + 1 :], outside)


#: An entry of a constant, such as a block's window. It is a view, so a loop copies nothing.
_LOOK_UP = Op("look_up", _look_up, result=Result.VIEW, host_operands=(1,))
_MOST_INTEGERS, _MOST_FLOATS = 1 << 16, 1 << 8

_Placed = Union[Register, Buffer]


def place(program: Block, held: Iterable[Buffer], device: torch.device) -> Set[Buffer]:
    """Insert the transfers. Return the buffers that lie on the device, as the `held` ones do."""
    pending: List[_Placed] = list(held)
    followers: Dict[_Placed, List[_Placed]] = {}
    for step in program.walk():
        made = {*step.outputs, *(value for body in step.bodies for value in body.parameters)}
        for ends in _placed_together(step):
            results = [end for end in ends if isinstance(end, Buffer) or end in made]
            for end in ends:
                followers.setdefault(end, []).extend(results)
        if step.kernel or (step.op.run and not all(map(_is_small, step.outputs))):
            pending += step.outputs  # A kernel runs only on its own device.
    remote: Set[_Placed] = set()
    while pending:
        item = pending.pop()
        remote.add(item)
        pending += followers.pop(item, ())
    _insert_transfers(program, [], remote, device)
    return {item for item in remote if isinstance(item, Buffer)}


def _is_small(register: Register) -> bool:
    """A matrix of floats is data at any size, so a step is placed alike for one row and many."""
    shape = register.spec.shape
    if register.spec.dtype.is_floating_point:
        return len(shape) < 2 and math.prod(shape) <= _MOST_FLOATS
    return math.prod(shape) <= _MOST_INTEGERS


def _placed_together(step: Step) -> List[List[_Placed]]:
    """Return sets of values. If one of a set is on the device, so are the results in that set."""
    if step.op is control.REMOTE_STORE:
        return [[step.inputs[1], step.attrs["buffer"]]]
    if step.op is control.REMOTE_LOAD:
        return [[step.attrs["buffer"], *step.outputs]]
    if step.bodies:
        columns = [step.outputs, *(body.results for body in step.bodies)]
        if step.op is control.REPEAT:
            columns += [step.inputs, step.bodies[0].parameters]
        return [list(row) for row in zip(*columns)]
    return [[*step.inputs, *step.outputs]]


def _insert_transfers(
    block: Block,
    outputs: List[Register],
    remote: Set[_Placed],
    device: torch.device,
    before_loop: Optional[Callable[[Register], Register]] = None,
) -> None:
    """A loop's body leaves to `before_loop` what it reads from outside, which then moves once."""
    steps: List[Step] = []
    moved: Dict[Register, Register] = {}
    makers = {output: step for step in block.steps for output in step.outputs}

    def move(register: Register, result: Register) -> Step:
        maker = makers.get(register)
        if maker and maker.op is GATHER:
            table, index = maker.inputs
            if table.constant is not None and not index.spec.shape:
                return Step(_LOOK_UP, [on_device(table), index], [result], maker.attrs)
        return Step(control.TRANSFER, [register], [result], {"device": device})

    def on_device(register: Register) -> Register:
        if register in remote:
            return register
        if before_loop and register not in makers and register not in block.parameters:
            return before_loop(register)
        if register not in moved:
            constant = None if register.constant is None else register.constant.to(device)
            moved[register] = Register(register.spec, constant)
            if constant is None:
                steps.append(move(register, moved[register]))
        return moved[register]

    for step in block.steps:
        for index, register in enumerate(step.inputs):
            if _needs_on_device(step, index, remote):
                step.inputs[index] = on_device(register)
        for body in step.bodies:
            hoist = on_device if step.op is control.REPEAT else None
            _insert_transfers(body, step.outputs, remote, device, hoist)
        steps.append(step)
    block.results = [on_device(r) if o in remote else r for r, o in zip(block.results, outputs)]
    block.steps = steps


def _needs_on_device(step: Step, index: int, remote: Set[_Placed]) -> bool:
    if step.op is control.REMOTE_STORE:
        return index == 1 and step.attrs["buffer"] in remote
    if step.op is control.REPEAT:
        return step.outputs[index] in remote
    return bool(step.op.run) and step.outputs[0] in remote and index not in step.host_operands
