"""Decide whether a backend may record a loop once and replay it, and if not, say why.

A step is *varying* if its results may differ from run to run. The others, such as a counter's
arithmetic, need only run while the loop is recorded. On a CPU each varying step needs a
capturable kernel. An accelerator records plain forms too, but nothing that the host works out.
"""

import functools
import itertools
import math
from typing import Callable, Dict, Iterator, List, Mapping, Optional, Set

from ..backends.protocol import Kernel
from ..ir.graph import Result
from ..ops.cache import PAGED_ATTENTION, WRITE_PAGES
from ..ops.collectives import POSITION
from ..ops.control import REMOTE_LOAD, REMOTE_STORE, REPEAT, TRANSFER
from .ownership import COPY
from .program import Block, Register, Step

# A recording keeps every result, and with more elements than this Python's time no longer matters.
_MOST_KEPT, _LEAST_COUNTED = 1 << 22, 1 << 8
_MOST_COPIED = 1 << 18  # elements that a loop reads from outside, which each replay copies
NOT_DECODING = "a GPU captures only the loops that read a key-value cache"


def varying_steps(loop: Step) -> List[Step]:
    (body,) = loop.bodies
    varying = _varying_registers(loop)
    return [step for step in body.steps if not _is_pure(step) or varying & step.reads()]


def outer_reads(loop: Step) -> List[Register]:
    """Return the registers, other than constants, that the body reads from outside the loop."""
    (body,) = loop.bodies
    own = {*body.parameters, *(output for step in body.walk() for output in step.outputs)}
    return [register for register in body.reads() - own if register.constant is None]


def find_obstacle(loop: Step, kernels: Mapping[Step, Optional[Kernel]]) -> str:
    """Return why the loop cannot be captured with these kernels for its varying steps, or ""."""
    obstacles = _obstacles(loop, kernels, lambda step: _lacks_kernel(kernels[step]))
    return next(itertools.chain(obstacles, _excesses(loop)), "")


def choose_for_accelerator(program: Block) -> None:
    """Capture the loops that decode, whose kernels are too short to hide Python.

    This needs the transfers to be in place.
    """
    for loop in (step for step in program.walk() if step.op is REPEAT):
        kernels = {step: step.kernel for step in loop.bodies[0].steps}
        flaw = functools.partial(_flaw_on_accelerator, _varying_registers(loop))
        decodes = any(step.op is PAGED_ATTENTION for step in kernels)
        loop.obstacle = next(_obstacles(loop, kernels, flaw), "") if decodes else NOT_DECODING
        loop.is_captured = not loop.obstacle


def release_loops_with_copies(program: Block) -> None:
    """Give up the captured loops to which `ownership` has added a copy, which has no kernel."""
    for loop in program.walk():
        if loop.is_captured and any(step.op is COPY for step in loop.walk()):
            loop.is_captured, loop.obstacle = False, "it must copy a tensor in each round"


def _is_pure(step: Step) -> bool:
    return step.op.run is not None and not (step.op.mutates or step.op.has_effects)


def _varying_registers(loop: Step) -> Set[Register]:
    (body,) = loop.bodies
    varying = set(outer_reads(loop))
    carried = {p for p, start in zip(body.parameters, loop.inputs) if start.constant is None}
    while True:
        varying |= carried
        for step in body.steps:
            if not _is_pure(step) or varying.intersection(step.inputs):
                varying.update(step.outputs)
        carried = {p for p, result in zip(body.parameters, body.results) if result in varying}
        if carried <= varying:
            return varying


def _lacks_kernel(kernel: Optional[Kernel]) -> str:
    if kernel is None:
        return "has no capturable kernel for its operands"
    return "" if kernel.capturable else f"uses the kernel {kernel.name}, which is not capturable"


def _flaw_on_accelerator(varying: Set[Register], step: Step) -> str:
    if (step.op.run is None and step.op is not POSITION) or step.op.has_effects:
        return "needs the host"
    on_host = (0,) if step.op is TRANSFER else step.host_operands
    if any(r in varying for index, r in enumerate(step.inputs) if index in on_host):
        return "takes a value from the host that may differ in each run"
    if step.op.mutates and step.op is not WRITE_PAGES:  # A recording is tried beside the loop.
        return "could not be run twice"
    return _lacks_kernel(step.kernel) if step.kernel else ""


def _obstacles(
    loop: Step, kernels: Mapping[Step, Optional[Kernel]], flaw_of: Callable[[Step], str]
) -> Iterator[str]:
    varying = _varying_registers(loop)
    loads: Dict[Register, Step] = {}  # also of what has since been changed in place
    for step, kernel in kernels.items():
        name = f"{step.label} at {step.location}" if step.location else step.label
        if step.op is REMOTE_LOAD:
            loads[step.outputs[0]] = step
            if step.inputs[0] in varying:
                yield f"{name} may load another entry in each run"
        elif step.op is REMOTE_STORE:
            load = loads.get(step.inputs[1])
            if not load or (load.attrs, load.inputs[0]) != (step.attrs, step.inputs[0]):
                yield f"{name} stores something other than what that entry held"
        elif flaw := flaw_of(step):
            yield f"{name} {flaw}"
        elif (
            kernel
            and kernel.weight_layout
            and any(step.inputs[n] not in loads for n in kernel.weights)
        ):
            yield f"{name} takes a packed weight from outside the loop"
        elif not all(register in loads for register in step.inputs[: step.op.mutates]):
            yield f"{name} overwrites a tensor that the loop has not loaded"
        else:
            loads.update(zip(step.outputs, map(loads.__getitem__, step.inputs[: step.op.mutates])))


def _excesses(loop: Step) -> Iterator[str]:
    results = [r for step in loop.bodies[0].steps if _allocates(step) for r in step.outputs]
    if _size(results) * loop.attrs["count"] > _MOST_KEPT:
        yield "its results are too large to keep"
    if _size(outer_reads(loop)) > _MOST_COPIED:
        yield "it reads large tensors from outside the loop"


def _allocates(step: Step) -> bool:
    return _is_pure(step) and step.op.result is Result.FRESH


def _size(registers: List[Register]) -> int:
    return sum(max(math.prod(register.spec.shape), _LEAST_COUNTED) for register in registers)
