"""Rewrites that depend on which kernels the backend has. Each leaves dead steps behind."""

from typing import Dict, List, Optional

from ..backends.protocol import Backend
from ..ir.graph import Op
from ..ops.attention import ATTENTION_GRADIENTS, ATTENTION_GRADIENTS_GIVEN_OUTPUT
from ..ops.autograd import BY_PYTORCH
from ..ops.elementwise import GELU, GELU_GRADIENT, MUL
from ..ops.gating import GATE, GATE_GRADIENTS, activation_of
from ..ops.shaping import CONCAT
from .lower import Chooser
from .program import Block, Register, Step


def specialise(program: Block, backend: Backend) -> None:
    chooser = Chooser(program, backend)
    for step in program.walk():
        if step.op is ATTENTION_GRADIENTS_GIVEN_OUTPUT and not chooser.fastest(step):
            step.op, step.inputs = ATTENTION_GRADIENTS, step.inputs[1:]  # and nothing saves that
    if any(kernel.op is GATE for kernel in backend.kernels):
        for block in program.blocks():
            _fuse_gate_gradients(block, chooser)
            _fuse_gates(block, chooser)


def _fuse_gates(block: Block, chooser: Chooser) -> None:
    """Fuse an activation with the product that reads it first."""
    unread: Dict[Register, Step] = {}
    absorbed = set()
    for step in block.steps:
        first = unread.get(step.inputs[0]) if step.op is MUL else None
        if first and step.inputs[1] is not step.inputs[0]:
            operands, results = [*first.inputs, step.inputs[1]], [*step.outputs, *first.outputs]
            if _become(
                step, GATE, operands, results, activation_of(first.op, first.attrs), chooser
            ):
                absorbed.add(first)
                del unread[first.outputs[0]]
        for register in step.reads():
            unread.pop(register, None)
        if activation_of(step.op, step.attrs):
            unread[step.outputs[0]] = step
    block.steps = [step for step in block.steps if step not in absorbed]


def _fuse_gate_gradients(block: Block, chooser: Chooser) -> None:
    """Fuse `concat(activation_gradient(grad * values, gates), grad * activated)`."""
    makers = {register: step for step in block.steps for register in step.outputs}
    for step in block.steps:
        if step.op is not CONCAT or len(step.inputs) != 2 or step.attrs["axis"] != 1:
            continue
        of_gates, of_values = map(makers.get, step.inputs)
        activation = _differentiated(of_gates) if of_gates else None
        scaled = makers.get(of_gates.inputs[0]) if of_gates and activation else None
        if not (of_gates and scaled and of_values and scaled.op is of_values.op is MUL):
            continue
        if scaled.inputs[0] is of_values.inputs[0]:
            operands = [scaled.inputs[0], of_gates.inputs[1], scaled.inputs[1], of_values.inputs[1]]
            _become(step, GATE_GRADIENTS, operands, step.outputs, activation, chooser)


def _differentiated(step: Step) -> Optional[str]:
    """Return the activation whose gradient the step computes, if any."""
    if step.op is BY_PYTORCH:
        return activation_of(step.attrs["of"], step.attrs["attrs"])
    return activation_of(GELU, step.attrs) if step.op is GELU_GRADIENT else None


def _become(
    step: Step,
    op: Op,
    inputs: List[Register],
    outputs: List[Register],
    activation: Optional[str],
    chooser: Chooser,
) -> bool:
    """Turn the step into `op`, if the inputs are matrices of one shape that a kernel takes."""
    fused, spec = Step(op, inputs, outputs, {"activation": activation}), inputs[0].spec
    if len(spec.shape) != 2 or any(r.spec != spec for r in inputs) or not chooser.fastest(fused):
        return False
    step.op, step.inputs, step.outputs, step.attrs = op, inputs, outputs, fused.attrs
    return True
