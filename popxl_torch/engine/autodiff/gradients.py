"""Reverse-mode differentiation: from a graph to a separate graph of its gradients."""

from dataclasses import dataclass, replace
from typing import Any, Dict, FrozenSet, List, Optional, Sequence, Set, Tuple

import torch

from ..ir.graph import Alias, Flow, Graph, Node, Op, ProgramError, Spec, Value
from ..ir.notices import warn
from ..ops import control
from ..ops.autograd import BY_PYTORCH
from ..ops.control import CALL, CONDITIONAL
from ..ops.elementwise import ADD, DETACH
from ..ops.reductions import SUM_TO
from ..ops.shaping import BROADCAST, SLICE, SPLIT
from ..strict import gradient_limits
from .recomputation import recompute
from .regathering import regathered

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
    whole_callees: bool = False,
) -> Derivative:
    """Build the gradient graph. `known` supplies those of called graphs, and gains new ones.

    A new one covers the inputs that its calls need, or with `whole_callees` all that it can.
    """
    gradient_limits.refuse_writes(forward, supplied=known)
    if whole_callees:
        _differentiate_callees(forward, known)
    tape = _Tape(forward, provided, required, known)
    for value in required:
        if value not in tape.gradients:
            advice = "Leave indices, seeds and unused inputs out of grads_required."
            causes = " ".join([*tape.warnings.values(), advice])
            raise ProgramError(f"No gradient reaches {value.name} in {forward.name}. {causes}")
    return tape.finish(required)


def _differentiate_callees(caller: Graph, known: Dict[Graph, Derivative]) -> None:
    for node in caller.nodes:
        for callee in node.callees if node.op in (CALL, CONDITIONAL) else ():
            if callee not in known:
                _differentiate_callees(callee, known)
                known[callee] = _callee_derivative(callee, frozenset(), known)


def _callee_derivative(
    callee: Graph, skipped: FrozenSet[Value], known: Dict[Graph, Derivative]
) -> Derivative:
    provided = [value for value in callee.outputs if value.dtype.is_floating_point]
    required = [value for value in callee.inputs if value not in skipped]
    tape = _Tape(callee, provided, required, known)
    return replace(tape.finish([v for v in required if v in tape.gradients]), skipped=skipped)


class _Tape:
    """Walks a graph backwards. Gradient rules call it to add ops, on forward values too."""

    refusal = staticmethod(gradient_limits.refusal)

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
        self._regathered = regathered(forward)
        self._replayed: Dict[Value, Value] = {}
        self._active: Set[Value] = set(required)  # these, and what follows from them
        self._needed_of: Dict[Graph, Set[Value]] = {}  # each callee's inputs that are active
        for node in forward.nodes:
            self._note_activity(node)
        self.warnings: Dict[Node, str] = {}
        self.gradients: Dict[Value, Value] = {}
        for value in provided:
            self._receive(value, self._graph.add_input(value.spec, f"Gradient___{value.name}"))
        for node in reversed(forward.nodes):
            if any(v in self.gradients for v in node.outputs) and any(map(self.needs, node.inputs)):
                for operand, gradient in zip(node.inputs, self._through(node)):
                    if gradient is not None and self.needs(operand):
                        self._receive(operand, gradient)

    def __call__(self, op: Op, *operands: Value, **attrs: Any) -> Any:
        outputs = self._graph.add_node(op, [self._local(v) for v in operands], **attrs).outputs
        return outputs[0] if len(outputs) == 1 else outputs

    def needs(self, value: Value) -> bool:
        """Return whether this forward value's gradient is wanted. A rule may skip the others."""
        return value in self._active

    def zeros(self, spec: Spec) -> Value:
        return _zeros(self._graph, spec)

    def finish(self, required: Sequence[Value]) -> Derivative:
        """Drop the nodes that no required gradient needs, and output the values to save."""
        graph, forward = self._graph, self._forward
        graph.outputs = [self.gradients[value] for value in required]
        at_hand, saved = {*forward.inputs, *forward.outputs}, self._prune()
        if forward.is_branch:  # its outputs must stay like the other branch's
            inner = {value: self._saved.pop(value) for value in saved if value not in at_hand}
            recompute(forward, graph, inner, self._imported)
            saved = self._prune()
        for value in saved:
            graph.inputs.append(self._saved[value])
            if value not in at_hand:
                forward.add_output(value)
        for node, message in self.warnings.items():
            warn(message, node.location)
        inputs = [(value, True) for value in self._provided] + [(value, False) for value in saved]
        return Derivative(graph, inputs, list(required))

    def _prune(self) -> List[Value]:
        """Keep the nodes that lead to an output, and return the forward values that they read."""
        needed, kept = set(self._graph.outputs), []
        for node in reversed(self._graph.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self._graph.nodes = kept[::-1]
        saved = [value for value, local in self._saved.items() if local in needed]
        return sorted(saved, key=lambda value: value.name)

    def _note_activity(self, node: Node) -> None:
        if node.op is not DETACH and any(map(self.needs, node.inputs)):
            self._active.update(node.outputs)
        for callee, passed in _by_callee(node):
            needed = self._needed_of.setdefault(callee, set())
            needed.update(inner for inner, outer in passed.items() if self.needs(outer))

    def _local(self, value: Value) -> Value:
        if value.graph is self._graph:
            return value
        if value in self._regathered:
            if value not in self._replayed:
                node = self._regathered[value]
                again = self._graph.add_node(node.op, [self._local(node.inputs[0])], **node.attrs)
                self._replayed.update(zip(node.outputs, again.outputs))
            return self._replayed[value]
        return self._imported(value)

    def _imported(self, value: Value) -> Value:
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
        if node.op in (CALL, CONDITIONAL):
            return self._through_callees(node)
        if rule is Flow.REFUSED or (node.op is SLICE and node.alias is Alias.VIEW):
            raise self.refusal(node)
        if rule is Flow.STOPS or node.alias is Alias.VIEW:
            if message := gradient_limits.stop_warning(node):
                self.warnings[node] = message
            return ()
        if node.op is SPLIT and not all(value in self.gradients for value in node.outputs):
            self.warnings[node] = (
                "A piece of this split gets no gradient. The SDK supplies no zeros for it, and "
                "raises. To drop part of an axis, slice it."
            )
        gradients = [self._gradient_of(value) for value in node.outputs]
        if callable(rule):
            return rule(self, node, *gradients)
        return [
            self(BY_PYTORCH, *gradients, *node.inputs, of=node.op, attrs=node.attrs, index=index)
            if operand.dtype.is_floating_point and self.needs(operand)
            else None
            for index, operand in enumerate(node.inputs)
        ]

    def _through_callees(self, node: Node) -> Sequence[Optional[Value]]:
        derivatives = [self._derivative_of(callee) for callee in node.callees]
        arguments = [
            argument
            for derivative, (callee, passed) in zip(derivatives, _by_callee(node))
            for argument in self._arguments(derivative, callee, passed, node.outputs)
        ]
        if node.op is CALL:
            back = control.add_call(self._graph, derivatives[0].graph, arguments)
        else:
            branches = [_as_branch(derivatives, index) for index in (0, 1)]
            condition = self._local(node.inputs[0])
            back = control.add_conditional(self._graph, condition, branches, arguments)
        results = iter(back.outputs)
        gradients: List[Optional[Value]] = [] if node.op is CALL else [None]
        for derivative, callee in zip(derivatives, node.callees):
            found = dict(zip(derivative.outputs, results))
            gradients += map(found.get, callee.inputs)
        return gradients

    def _arguments(
        self, derivative: Derivative, callee: Graph, passed: Dict[Value, Value], given: List[Value]
    ) -> List[Value]:
        """Return the arguments of a callee's gradient graph, for a call with outputs `given`."""
        if len(derivative.inputs) != len(derivative.graph.inputs):
            raise ProgramError(
                f"{derivative.graph.name}, the gradient graph supplied for {callee.name}, "
                "has inputs that its information does not describe, such as accumulators."
            )
        outside = {**dict(zip(callee.outputs, given)), **passed}
        exits: Dict[Value, List[Value]] = {}  # one value may leave the callee as several outputs
        for inner, outer in zip(callee.outputs, given):
            exits.setdefault(inner, []).append(outer)
        return [
            self._gradient_of(exits[value].pop(0)) if is_gradient else self._local(outside[value])
            for value, is_gradient in derivative.inputs
        ]

    def _derivative_of(self, callee: Graph) -> Derivative:
        """Return the callee's one gradient graph, rebuilt if these calls need more gradients."""
        needed, known = self._needed_of[callee], self._known.get(callee)
        if not known or needed & known.skipped:
            skipped = (known.skipped if known else frozenset(callee.inputs)) - needed
            self._known[callee] = _callee_derivative(callee, skipped, self._known)
        return self._known[callee]


def _by_callee(node: Node) -> List[Tuple[Graph, Dict[Value, Value]]]:
    """Return each graph that a node calls, with the caller's value for each of its inputs."""
    arguments = iter(control.arguments(node))
    return [(callee, dict(zip(callee.inputs, arguments))) for callee in node.callees]


def _as_branch(derivatives: Sequence[Derivative], taken: int) -> Graph:
    """Build a branch that returns both branches' input gradients: zeros for the one not taken."""
    inner = derivatives[taken].graph
    graph = Graph(f"{inner.name}_{('then', 'else')[taken]}")
    inputs = [graph.add_input(value.spec, value.name) for value in inner.inputs]
    for index, derivative in enumerate(derivatives):
        if index == taken:
            graph.outputs += control.add_call(graph, inner, inputs).outputs
        else:
            graph.outputs += [_zeros(graph, value.spec) for value in derivative.outputs]
    return graph


def _zeros(graph: Graph, spec: Spec) -> Value:
    zero = Value(graph, Spec((), spec.dtype), data=torch.zeros((), dtype=spec.dtype.storage))
    return graph.add_node(BROADCAST, [zero], spec=spec).outputs[0]
