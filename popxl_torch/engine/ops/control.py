"""Calls, loops, branches and transfers. The compiler handles these itself."""

from typing import List, Sequence

from ..ir.graph import Graph, Node, Op, ProgramError, Value
from .specs import declared

CALL = Op("call", infer=declared)
REPEAT = Op("repeat", infer=declared)
CONDITIONAL = Op("conditional", infer=declared)

REMOTE_LOAD = Op("remote_load", infer=lambda offset, buffer: [buffer.spec])
REMOTE_STORE = Op("remote_store", infer=lambda offset, value, buffer: [])
HOST_LOAD = Op("host_load", infer=lambda stream: [stream.spec])
HOST_STORE = Op("host_store", infer=lambda value, stream: [])
#: The compiler's copy of a value from the host to an accelerator.
TRANSFER = Op("transfer", lambda t, device: t.to(device, non_blocking=True, copy=True))


def add_call(caller: Graph, callee: Graph, inputs: Sequence[Value]) -> Node:
    node = _add(caller, CALL, callee, inputs)
    node.attrs["caller"] = caller
    callee.calls.append(node)
    return node


def add_repeat(caller: Graph, body: Graph, count: int, inputs: Sequence[Value]) -> Node:
    carried = f"The inputs of {body.name} and the outputs that replace them, by position,"
    _require_same_types(carried, body.inputs, body.outputs)
    node = _add(caller, REPEAT, body, inputs)
    node.attrs["count"] = count
    return node


def add_conditional(
    caller: Graph, condition: Value, branches: Sequence[Graph], inputs: Sequence[Value]
) -> Node:
    """Add a conditional. `inputs` are those of the first branch, then those of the second."""
    then, otherwise = branches
    _require_same_types("The branches' inputs", then.inputs + otherwise.inputs, inputs)
    _require_same_types("The branches' outputs", then.outputs, otherwise.outputs)
    specs = [output.spec for output in then.outputs]
    node = caller.add_node(CONDITIONAL, [condition, *inputs], specs=specs)
    node.callees = (then, otherwise)
    then.is_branch = otherwise.is_branch = True
    return node


def arguments(node: Node) -> List[Value]:
    """Return the operands that fill the inputs of the node's callees, in their order."""
    return node.inputs[1:] if node.op is CONDITIONAL else node.inputs


def _add(caller: Graph, op: Op, callee: Graph, inputs: Sequence[Value]) -> Node:
    _require_same_types(f"The inputs of {callee.name}", callee.inputs, inputs)
    node = caller.add_node(op, inputs, specs=[output.spec for output in callee.outputs])
    node.callees = (callee,)
    node.by_ref = {index for index, value in enumerate(callee.inputs) if value in callee.by_ref}
    return node


def _require_same_types(what: str, expected: Sequence[Value], given: Sequence[Value]) -> None:
    for wanted, value in zip(expected, given):
        if wanted.spec != value.spec:
            raise ProgramError(
                f"{what} do not match: {wanted.name} is {wanted.spec}, "
                f"but {value.name} is {value.spec}."
            )
