"""Track which register holds each tensor of a graph, through in-place writes and views."""

from typing import Callable, Dict

from ..ir.graph import Alias, Node, Value
from ..ops.elementwise import DETACH
from ..ops.shaping import RESHAPE, TRANSPOSE, write_back
from .program import Register


class Tensors:
    """Maps tensors to registers. A tensor and its reshapes and transposes are one *family*.

    A write reaches other members only when they are read, so a long chain of views stays cheap.
    Views of parts, or of several tensors, are worked out on each use.
    """

    def __init__(self, add: Callable[..., Register], constant: Callable[[Value], Register]) -> None:
        self._add, self._constant = add, constant
        self._targets: Dict[Value, Value] = {}  # of the results of writes
        self._views: Dict[Value, Node] = {}
        self._heads: Dict[Value, Value] = {}  # of the views that are in a family
        # By head, the members whose content is known. The first is the one last written.
        self._known: Dict[Value, Dict[Value, Register]] = {}

    def note_alias(self, node: Node) -> None:
        result, base = node.outputs[0], self._original(node.inputs[0])
        if node.alias is Alias.WRITE:
            self._targets[result] = base
            return
        self._views[result] = node
        if node.op in (RESHAPE, TRANSPOSE, DETACH) and self._has_family(base):
            self._heads[result] = self._heads.get(base, base)

    def read(self, value: Value) -> Register:
        value = self._original(value)
        if not self._has_family(value):
            node = self._views[value]
            return self._add(node.op, list(map(self.read, node.inputs)), value.spec, **node.attrs)
        head = self._heads.get(value, value)
        if head not in self._known:
            self._known[head] = {head: self._constant(head)}
        known, path = self._known[head], []
        while value not in known and value is not head:
            path.append(value)
            value = self._base(value)
        if value not in known:
            self._reach_head(known)
        for view in reversed(path):
            node, base = self._views[view], known[self._base(view)]
            known[view] = self._add(node.op, [base], view.spec, **node.attrs)
        return known[path[0] if path else value]

    def write(self, value: Value, register: Register) -> None:
        value = self._original(value)
        if self._has_family(value):
            self._known[self._heads.get(value, value)] = {value: register}
            return
        for base, changed in write_back(self._views[value], register, self.read, self._add):
            self.write(base, changed)

    def _reach_head(self, known: Dict[Value, Register]) -> None:
        view = next(iter(known))
        while view in self._views:
            ((_, changed),) = write_back(self._views[view], known[view], self.read, self._add)
            view = self._base(view)
            known[view] = changed

    def _original(self, value: Value) -> Value:
        return self._targets.get(value, value)

    def _base(self, view: Value) -> Value:
        return self._original(self._views[view].inputs[0])

    def _has_family(self, value: Value) -> bool:
        return value in self._heads or value not in self._views
