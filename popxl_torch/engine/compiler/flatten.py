"""Inlines calls, and turns each in-place write into a new register.

PopXL's copies into and out of calls cost nothing here, because registers never change.
"""

from typing import Any, Dict, List, Sequence, Tuple

import torch

from .. import dtypes
from ..graph import Alias, Graph, Node, Op, Spec, Value
from ..ops import control
from ..ops.elementwise import CAST, DETACH, IDENTITY, UNSIGNED_MASKS, WRAP
from ..ops.shaping import undo_view
from ..ops.updates import ASSIGN
from ..state import Variable
from .program import Block, Register, Step


def flatten(main: Graph, variables: Sequence[Variable]) -> Block:
    """An on-device variable is loaded at the start, and stored at the end if it changed."""
    block = Block()
    frame = _Frame(block, constants={})
    first = frame.constant(Spec((), dtypes.int32), torch.tensor(0, dtype=torch.int32))
    resident = {variable.value: variable.buffer for variable in variables if variable.value}
    for value, buffer in resident.items():
        frame.held[value] = frame.add(control.REMOTE_LOAD, [first], value.spec, buffer=buffer)
    loaded = dict(frame.held)
    frame.run(main)
    for value, buffer in resident.items():
        if frame.read(value) is not loaded[value]:
            store = Step(control.REMOTE_STORE, [first, frame.read(value)], [], {"buffer": buffer})
            block.steps.append(store)
    return block


class _Frame:
    """One execution of one graph: the register that each of its tensors holds by now."""

    def __init__(self, block: Block, constants: Dict[Any, Register]) -> None:
        self._block, self._constants = block, constants
        self._aliases: Dict[Value, Node] = {}
        self.held: Dict[Value, Register] = {}

    def add(self, op: Op, inputs: List[Register], output: Spec, **attrs: Any) -> Register:
        self._block.steps.append(Step(op, inputs, [Register(output)], attrs))
        return self._block.steps[-1].outputs[0]

    def constant(self, spec: Spec, data: torch.Tensor) -> Register:
        # Equal integers share a register, so that two offsets can be seen to be the same.
        key = (spec, data.item() if spec.shape == () and spec.dtype.is_int else id(data))
        return self._constants.setdefault(key, Register(spec, data))

    def read(self, value: Value) -> Register:
        if value in self.held:
            return self.held[value]
        if value.data is not None:
            return self.constant(value.spec, value.data)
        node = self._aliases[value]
        base = self.read(node.inputs[0])
        if node.alias is Alias.WRITE:
            return base
        return self.add(node.op, [base], value.spec, **node.attrs)

    def write(self, value: Value, register: Register) -> None:
        node = self._aliases.get(value)
        if node is None:
            self.held[value] = register
            return
        base = node.inputs[0]
        if node.alias is Alias.VIEW:
            undo = undo_view(node.op, base.spec, **node.attrs)
            register = self.add(node.op, [register], base.spec, **undo)
        self.write(base, register)

    def run(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.alias is not Alias.NONE:
                self._aliases[node.outputs[0]] = node
            if node.alias is not Alias.VIEW:
                results = self._results(node, [self.read(value) for value in node.inputs])
                for value, register in zip(node.outputs, results):
                    self.write(value, register)

    def _results(self, node: Node, operands: List[Register]) -> List[Register]:
        unchanged = node.op is CAST and node.inputs[0].dtype is node.outputs[0].dtype
        if unchanged or node.op in (IDENTITY, DETACH):
            return operands
        if node.op is ASSIGN and operands[0].spec == operands[1].spec:
            return operands[1:]
        if node.op is control.CONDITIONAL:
            return self._branch(node, operands)
        if node.callees:
            results, finals = (
                self._inline(self._block, node.callees[0], operands)
                if node.op is control.CALL
                else self._loop(node, operands)
            )
            for index in sorted(node.by_ref):
                if finals[index] is not operands[index]:
                    self.write(node.inputs[index], finals[index])
            return results
        outputs = [Register(value.spec) for value in node.outputs]
        self._block.steps.append(Step(node.op, operands, outputs, dict(node.attrs)))
        if node.op.run is None:
            return outputs
        return [self._wrapped(register) for register in outputs]

    def _wrapped(self, register: Register) -> Register:
        mask = UNSIGNED_MASKS.get(register.spec.dtype)
        return self.add(WRAP, [register], register.spec, mask=mask) if mask else register

    def _inline(
        self, block: Block, graph: Graph, operands: Sequence[Register]
    ) -> Tuple[List[Register], List[Register]]:
        """The graph's outputs, and its inputs as they end up."""
        frame = _Frame(block, self._constants)
        frame.held.update(zip(graph.inputs, operands))
        frame.run(graph)
        return [frame.read(v) for v in graph.outputs], [frame.read(v) for v in graph.inputs]

    def _loop(self, node: Node, operands: List[Register]) -> Tuple[List[Register], List[Register]]:
        body, count = Block(), len(node.outputs)  # autodiff may since have added outputs
        if node.attrs["count"] == 1:
            outputs, finals = self._inline(self._block, node.callees[0], operands)
            return outputs[:count], outputs[:count] + finals[count:]
        parameters = [Register(operand.spec) for operand in operands]
        outputs, finals = self._inline(body, node.callees[0], parameters)
        following = {index: finals[index] for index in node.by_ref}
        following.update(enumerate(outputs[:count]))
        carried = [i for i in sorted(following) if following[i] is not parameters[i]]
        body.parameters = [parameters[index] for index in carried]
        body.results = [following[index] for index in carried]
        body.rename({p: o for p, o in zip(parameters, operands) if p not in body.parameters})
        ends = [Register(o.spec) if i in carried else o for i, o in enumerate(operands)]
        starts, attrs = [operands[index] for index in carried], {"count": node.attrs["count"]}
        self._block.steps.append(Step(node.op, starts, [ends[i] for i in carried], attrs, [body]))
        return ends[:count], ends

    def _branch(self, node: Node, operands: List[Register]) -> List[Register]:
        condition, *arguments = operands
        bodies = [Block(), Block()]
        for body, graph in zip(bodies, node.callees):
            results, _ = self._inline(body, graph, arguments[: len(graph.inputs)])
            body.results = results[: len(node.outputs)]
            del arguments[: len(graph.inputs)]
        outputs = [Register(value.spec) for value in node.outputs]
        self._block.steps.append(Step(node.op, [condition], outputs, {}, bodies))
        return outputs
