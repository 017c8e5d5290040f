"""Makes single steps cheaper, or unnecessary."""

from dataclasses import replace
from typing import Dict

from ..backends.cpu import rows
from ..ops.elementwise import GELU, GELU_GRADIENT
from ..ops.shaping import RESHAPE
from .program import Block, Register

# Strict mode keeps PyTorch's, as a reference for these.
_FASTER = {
    GELU: replace(GELU, run=rows.gelu),
    GELU_GRADIENT: replace(GELU_GRADIENT, run=rows.gelu_gradient),
}


def simplify(program: Block) -> None:
    for step in program.walk():
        step.op = _FASTER.get(step.op, step.op)
    _skip_reshapes(program)


def _skip_reshapes(program: Block) -> None:
    """A chain becomes one, or none if it ends where it began. Decoding pays for every line."""
    origins: Dict[Register, Register] = {}
    unchanged: Dict[Register, Register] = {}
    for step in program.walk():
        if step.op is RESHAPE:
            (operand,), (result,) = step.inputs, step.outputs
            step.inputs[0] = origins[result] = origins.get(operand, operand)
            if origins[result].spec == result.spec:
                unchanged[result] = origins[result]
    program.rename(unchanged)
