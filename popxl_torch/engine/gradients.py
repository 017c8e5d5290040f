"""Reverse-mode differentiation: from a graph to a separate graph of its gradients."""

from dataclasses import dataclass, replace
from typing import Any, Dict, FrozenSet, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor

from .graph import Alias, Flow, Graph, Node, Op, ProgramError, Result, Spec, Value
from .ops.control import CALL, CONDITIONAL, add_call
from .ops.elementwise import ADD
from .ops.reductions import SUM_TO
from .ops.shaping import BROADCAST

#: A forward value, and whether its gradient is meant rather than the value itself.
Connection = Tuple[Value, bool]


@dataclass
class Derivative:
    """A gradient graph, and the forward value that each of its inputs and outputs stands for."""

    graph: Graph
    inputs: List[Connection]
    outputs: List[Value]
    skipped: FrozenSet[Value] = frozenset()  # a callee's inputs whose gradients no call needed


def differentiate(
    forward: Graph,
    provided: Sequence[Value],
    required: Sequence[Value],
    known: Dict[Graph, Derivative],
) -> Derivative:
    """Build the gradient graph. `known` supplies those of called graphs, and gains new ones."""
    tape = _Tape(forward, provided, required, known)
    for value in required:
        if value not in tape.gradients:
            raise ProgramError(
                f"No gradient reaches {value.name} in {forward.name}. "
                "Leave indices, seeds and unused inputs out of grads_required."
            )
    return tape.finish(required)


class _Tape:
    """Walks a graph backwards. Gradient rules call it to add ops, on forward values too."""

    def __init__(
        self,
        forward: Graph,
        provided: Sequence[Value],
        required: Sequence[Value],
        known: Dict[Graph, Derivative],
    ) -> None:
        self._forward, self._provided, self._known = forward, list(provided), known
        self._graph = Graph(f"{forward.name}_grad")
        self._saved: Dict[Value, Value] = {}
        self._active = self._downstream_of(required)
        self.gradients: Dict[Value, Value] = {}
        for value in provided:
            self._receive(value, self._graph.add_input(value.spec, f"Gradient___{value.name}"))
        for node in reversed(forward.nodes):
            if any(v in self.gradients for v in node.outputs) and self._is_active(node):
                for operand, gradient in zip(node.inputs, self._through(node)):
                    if gradient is not None and operand in self._active:
                        self._receive(operand, gradient)

    def __call__(self, op: Op, *operands: Value, **attrs: Any) -> Any:
        outputs = self._graph.add_node(op, [self._local(v) for v in operands], **attrs).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def needs(self, value: Value) -> bool:
        """Whether a gradient of this forward value is wanted. A rule may skip the others."""
        return value in self._active

    def zeros(self, spec: Spec) -> Value:
        zero = torch.zeros((), dtype=spec.dtype.storage)
        return self(BROADCAST, Value(self._graph, Spec((), spec.dtype), data=zero), spec=spec)

    def finish(self, required: Sequence[Value]) -> Derivative:
        """Drop what no required gradient needs, and make the forward graph give the rest."""
        graph, forward = self._graph, self._forward
        graph.outputs = [self.gradients[value] for value in required]
        needed, kept = set(graph.outputs), []
        for node in reversed(graph.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        graph.nodes = kept[::-1]
        saved = [value for value, local in self._saved.items() if local in needed]
        for value in saved:
            graph.inputs.append(self._saved[value])
            if value not in forward.inputs and value not in forward.outputs:
                forward.add_output(value)
        inputs = [(value, True) for value in self._provided] + [(value, False) for value in saved]
        return Derivative(graph, inputs, list(required))

    def _downstream_of(self, required: Sequence[Value]) -> Set[Value]:
        self._active = set(required)
        for node in self._forward.nodes:
            self._refuse_writes(node)
            if self._is_active(node):
                self._active.update(node.outputs)
        return self._active

    def _is_active(self, node: Node) -> bool:
        return any(value in self._active for value in node.inputs)

    def _refuse_writes(self, node: Node) -> None:
        if node.written:
            raise ProgramError(
                f"The graph {self._forward.name} contains a modifying op, {node.op.name} at "
                f"{node.location}, so it cannot be differentiated. Use the op's copying form."
            )
        for callee in node.callees:
            if node.op is CALL and callee not in self._known:
                for inner in callee.nodes:
                    self._refuse_writes(inner)

    def _local(self, value: Value) -> Value:
        if value.graph is self._graph:
            return value
        if value.data is not None:
            return Value(self._graph, value.spec, value.name, value.data)
        return self._saved.setdefault(value, Value(self._graph, value.spec, value.name))

    def _receive(self, value: Value, gradient: Value) -> None:
        if gradient.spec != value.spec:
            gradient = self(SUM_TO, gradient, spec=value.spec)
        earlier = self.gradients.get(value)
        self.gradients[value] = gradient if earlier is None else self(ADD, earlier, gradient)

    def _gradient_of(self, value: Value) -> Value:
        return self.gradients[value] if value in self.gradients else self.zeros(value.spec)

    def _through(self, node: Node) -> Sequence[Optional[Value]]:
        rule = node.op.gradient
        if node.op is CALL:
            return self._through_call(node)
        if node.op is CONDITIONAL:
            raise NotImplementedError("popxl_torch cannot differentiate a conditional yet.")
        if rule is Flow.STOPS or node.alias is Alias.VIEW:
            return ()
        if rule is Flow.REFUSED:
            raise ProgramError(f"A gradient reaches {node.op.name} at {node.location}.")
        gradients = [self._gradient_of(value) for value in node.outputs]
        if callable(rule):
            return rule(self, node, *gradients)
        return [
            self(_BY_PYTORCH, *gradients, *node.inputs, of=node.op, attrs=node.attrs, index=index)
            if operand.dtype.is_floating_point
            else None
            for index, operand in enumerate(node.inputs)
        ]

    def _through_call(self, call: Node) -> Sequence[Optional[Value]]:
        (callee,) = call.callees
        derivative = self._derivative_of(callee)
        results = list(zip(callee.outputs, call.outputs))
        outside = {**dict(results), **dict(zip(callee.inputs, call.inputs))}
        arguments = []
        for value, is_gradient in derivative.inputs:
            if is_gradient:  # one value may leave the callee as several outputs
                inner, outer = next(pair for pair in results if pair[0] is value)
                results.remove((inner, outer))
                arguments.append(self._gradient_of(outer))
            else:
                arguments.append(self._local(outside[value]))
        outputs = add_call(self._graph, derivative.graph, arguments).outputs
        found = dict(zip(derivative.outputs, outputs))
        return [found.get(value) for value in callee.inputs]

    def _derivative_of(self, callee: Graph) -> Derivative:
        """One gradient graph serves every call, so it is rebuilt if those here need more of it."""
        calls = [node for node in self._forward.nodes if node in callee.calls]
        pairs = (pair for call in calls for pair in zip(callee.inputs, call.inputs))
        needed = {inner for inner, outer in pairs if outer in self._active}
        known = self._known.get(callee)
        if known and not needed & known.skipped:
            return known
        skipped = (known.skipped if known else frozenset(callee.inputs)) - needed
        provided = [value for value in callee.outputs if value.dtype.is_floating_point]
        required = [value for value in callee.inputs if value not in skipped]
        tape = _Tape(callee, provided, required, self._known)
        derivative = tape.finish([value for value in required if value in tape.gradients])
        self._known[callee] = replace(derivative, skipped=skipped)
        return self._known[callee]


def _by_pytorch(grad: Tensor, *operands: Tensor, of: Op, attrs: Any, index: int) -> Tensor:
    assert of.run
    leaf = operands[index].detach().requires_grad_()
    arguments = [leaf if place == index else t for place, t in enumerate(operands)]
    with torch.enable_grad():
        arguments[: of.mutates] = [t.clone() for t in arguments[: of.mutates]]
        return torch.autograd.grad(of.run(*arguments, **attrs), leaf, grad)[0]


_BY_PYTORCH = Op(
    "pytorch_gradient",
    _by_pytorch,
    Flow.REFUSED,
    lambda grad, *operands, of, attrs, index: [operands[index]],
    Result.REPEATS,
)
