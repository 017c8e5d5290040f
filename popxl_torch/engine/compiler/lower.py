"""Choose each step's kernel, and the loops to capture. Nothing else chooses either."""

from typing import Dict, Iterator, List, Optional, Sequence, Set

from ..backends import usage
from ..backends.protocol import Backend, Kernel, Operand
from ..ir.graph import Op
from ..ops.control import REPEAT
from ..ops.shaping import TRANSPOSE
from . import capture
from .program import Block, Register, Step


class Chooser:
    """Finds a backend's kernels for the steps of one program."""

    def __init__(self, program: Block, backend: Backend) -> None:
        self._kernels: Dict[Op, List[Kernel]] = {}
        for kernel in backend.kernels:
            self._kernels.setdefault(kernel.op, []).append(kernel)
        self._transposed: Set[Register] = set()
        for step in program.walk():
            if step.op is TRANSPOSE and step.inputs[0] not in self._transposed:
                self._transposed.add(step.outputs[0])

    def fastest(self, step: Step, packs: bool = False) -> Optional[Kernel]:
        """Return the first kernel that accepts the step and pays, or None for the plain form."""
        accepting = self._accepting(step, packs)
        return next((k for k in accepting if k.pays(*self._operands(step), **step.attrs)), None)

    def capturable(self, step: Step) -> Optional[Kernel]:
        """Return a capturable kernel if one accepts the step, or else the step's own."""
        if step.kernel and (step.kernel.capturable or step.kernel.weight_layout):
            return step.kernel
        return next((kernel for kernel in self._accepting(step) if kernel.capturable), step.kernel)

    def _accepting(self, step: Step, packs: bool = False) -> Iterator[Kernel]:
        kernels = (k for k in self._kernels.get(step.op, ()) if bool(k.weight_layout) == packs)
        return (k for k in kernels if k.accepts(*self._operands(step), **step.attrs))

    def _operands(self, step: Step) -> Sequence[Operand]:
        return [self._operand(register) for register in step.inputs]

    def _operand(self, register: Register) -> Operand:
        spec = register.spec
        return Operand(spec.shape, spec.dtype.storage, register in self._transposed)


def lower(program: Block, backend: Backend, obstacle: str = "") -> None:
    """Set `step.kernel` from the operands' specs. An `obstacle` keeps all loops from capture."""
    chooser = Chooser(program, backend)
    for step in program.walk():
        step.kernel = step.kernel or chooser.fastest(step)  # A packed weight has fixed its own.
    for loop in (step for step in program.walk() if step.op is REPEAT):
        kernels = {step: chooser.capturable(step) for step in capture.varying_steps(loop)}
        loop.obstacle = obstacle or capture.find_obstacle(loop, kernels)
        loop.is_captured = not loop.obstacle
        if loop.is_captured:
            for step, kernel in kernels.items():
                step.kernel = kernel
    for step in program.walk():
        step.kernel = step.kernel and usage.noting(step.kernel)
