"""Inline calls, and turn each in-place write into a new register.

PopXL's copies into and out of calls cost nothing here, because registers never change.
"""

from typing import Any, Dict, List, Sequence, Tuple

import torch

from ..ir import dtypes
from ..ir.graph import Alias, Graph, Node, Op, Spec, Value
from ..ir.state import Variable
from ..ops import control
from ..ops.elementwise import CAST, DETACH, IDENTITY, UNSIGNED_MASKS, WRAP
from ..ops.updates import ASSIGN
from .program import Block, Register, Step
from .tensors import Tensors


def flatten(main: Graph, variables: Sequence[Variable]) -> Block:
    """Return the program as steps. On-device variables are loaded first, and stored if changed."""
    block = Block()
    frame = _Frame(block, constants={}, graphs=(main.name,))
    first = frame.constant(Spec((), dtypes.int32), torch.tensor(0, dtype=torch.int32))
    resident = {variable.value: variable.buffer for variable in variables if variable.value}
    loaded = {}
    for value, buffer in resident.items():
        loaded[value] = frame.add(control.REMOTE_LOAD, [first], value.spec, buffer=buffer)
        frame.tensors.write(value, loaded[value])
    frame.run(main)
    for value, buffer in resident.items():
        final = frame.tensors.read(value)
        if final is not loaded[value]:
            block.steps.append(Step(control.REMOTE_STORE, [first, final], [], {"buffer": buffer}))
    return block


class _Frame:
    """One execution of one graph, which adds its steps to a block."""

    def __init__(
        self, block: Block, constants: Dict[Any, Register], graphs: Tuple[str, ...]
    ) -> None:
        self._block, self._constants, self._graphs = block, constants, graphs
        self._location = ""
        self.tensors = Tensors(self.add, self._literal)

    def add(self, op: Op, inputs: List[Register], output: Spec, **attrs: Any) -> Register:
        return self._append(op, inputs, [Register(output)], attrs)[0]

    def _append(
        self, op: Op, inputs: List[Register], outputs: List[Register], attrs: Any, *bodies: Block
    ) -> List[Register]:
        step = Step(op, inputs, outputs, attrs, list(bodies), self._location, self._graphs)
        self._block.steps.append(step)
        return outputs

    def constant(self, spec: Spec, data: torch.Tensor) -> Register:
        # Equal integers share a register, so that two offsets can be seen to be the same.
        key = (spec, data.item() if spec.shape == () and spec.dtype.is_int else id(data))
        return self._constants.setdefault(key, Register(spec, data))

    def _literal(self, value: Value) -> Register:
        assert value.data is not None
        return self.constant(value.spec, value.data)

    def run(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._location = node.location
            if node.alias is not Alias.NONE:
                self.tensors.note_alias(node)
            if node.alias is not Alias.VIEW:
                results = self._results(node, list(map(self.tensors.read, node.inputs)))
                for value, register in zip(node.outputs, results):
                    self.tensors.write(value, register)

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
                    self.tensors.write(node.inputs[index], finals[index])
            return results
        outputs = [Register(value.spec) for value in node.outputs]
        self._append(node.op, operands, outputs, dict(node.attrs))
        if node.op.run is None:
            return outputs
        return [self._wrapped(register) for register in outputs]

    def _wrapped(self, register: Register) -> Register:
        mask = UNSIGNED_MASKS.get(register.spec.dtype)
        return self.add(WRAP, [register], register.spec, mask=mask) if mask else register

    def _inline(
        self, block: Block, graph: Graph, operands: Sequence[Register]
    ) -> Tuple[List[Register], List[Register]]:
        """Add a graph's steps to `block`. Return its outputs, and its inputs' final values."""
        frame = _Frame(block, self._constants, (*self._graphs, graph.name))
        for value, operand in zip(graph.inputs, operands):
            frame.tensors.write(value, operand)
        frame.run(graph)
        read = frame.tensors.read
        return list(map(read, graph.outputs)), list(map(read, graph.inputs))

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
        varying = set(body.parameters)
        body.rename({p: o for p, o in zip(parameters, operands) if p not in varying})
        ends = [Register(o.spec) if p in varying else o for p, o in zip(parameters, operands)]
        starts, attrs = [operands[index] for index in carried], {"count": node.attrs["count"]}
        self._append(node.op, starts, [ends[index] for index in carried], attrs, body)
        return ends[:count], ends

    def _branch(self, node: Node, operands: List[Register]) -> List[Register]:
        condition, *arguments = operands
        bodies = [Block(), Block()]
        for body, graph in zip(bodies, node.callees):
            results, _ = self._inline(body, graph, arguments[: len(graph.inputs)])
            body.results = results[: len(node.outputs)]
            del arguments[: len(graph.inputs)]
        outputs = [Register(value.spec) for value in node.outputs]
        return self._append(node.op, [condition], outputs, {}, *bodies)
