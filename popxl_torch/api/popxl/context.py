"""The state that governs ops as they are made: the current graph, names and ordering."""

from contextlib import contextmanager
from typing import TYPE_CHECKING, Dict, Iterator, List, Optional, Union

from popxl_torch.engine.graph import Node

if TYPE_CHECKING:
    from .graph import Graph
    from .ir import Ir

_Mode = Union[bool, str, None]


class Context:
    def __init__(self) -> None:
        self._graphs: List[Graph] = []
        self._name_scopes: List[str] = []
        self._mode: _Mode = None
        self._barrier: Dict[Graph, List[Node]] = {}  # what the next op must follow
        self._unordered: Dict[Graph, List[Node]] = {}  # ops of the open in_sequence(False)

    @property
    def graph(self) -> "Graph":
        if not self._graphs:
            raise RuntimeError("There is no current graph. Build ops inside `with ir.main_graph:`.")
        return self._graphs[-1]

    @property
    def main_graph(self) -> "Graph":
        return self.graph.main_graph

    @property
    def ir(self) -> "Ir":
        return self.graph.ir

    def push_graph(self, g: "Graph") -> None:
        if self._graphs and g.ir is not self.ir:
            raise RuntimeError("The graphs of two Irs cannot be nested.")
        self._graphs.append(g)

    def pop_graph(self) -> "Graph":
        return self._graphs.pop()

    @property
    def name_scopes(self) -> List[str]:
        return list(self._name_scopes)

    def push_name_scope(self, name: str) -> None:
        self._name_scopes.append(name)

    def pop_name_scope(self) -> str:
        return self._name_scopes.pop()

    @property
    def in_sequence(self) -> _Mode:
        return self._mode

    @in_sequence.setter
    def in_sequence(self, mode: _Mode) -> None:
        if mode is not False or self._mode is not False:
            self._barrier.update(self._unordered)
            self._unordered.clear()
        if mode in (None, "pass"):
            self._barrier.clear()
        self._mode = mode

    def _order(self, node: Node) -> None:
        node.after = self._barrier.get(self.graph, [])
        if self._mode is True:
            self._barrier[self.graph] = [node]
        elif self._mode is False:
            self._unordered.setdefault(self.graph, []).append(node)


_CONTEXT = Context()


def get_current_context() -> Context:
    return _CONTEXT


def get_current_graph() -> "Graph":
    return _CONTEXT.graph


def get_main_graph() -> "Graph":
    return _CONTEXT.main_graph


def get_ir() -> "Ir":
    return _CONTEXT.ir


@contextmanager
def in_sequence(mode: Union[bool, str] = True) -> Iterator[None]:
    """Run ops in the order in which they are made. False frees a block within a sequence."""
    if mode not in (True, False, "pass"):
        raise TypeError(f"in_sequence takes True, False or 'pass', not {mode!r}.")
    outer, _CONTEXT.in_sequence = _CONTEXT.in_sequence, mode
    try:
        yield
    finally:
        _CONTEXT.in_sequence = outer


@contextmanager
def name_scope(name: str) -> Iterator[None]:
    _CONTEXT.push_name_scope(name)
    try:
        yield
    finally:
        _CONTEXT.pop_name_scope()


@contextmanager
def ipu(ipu: int) -> Iterator[int]:
    """Place ops on one of a replica's IPUs. Placement never changes a value."""
    if ipu < 0:
        raise ValueError(f"An IPU's index cannot be {ipu}.")
    yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Place ops on the tiles reserved for transfers. Placement never changes a value."""
    yield


def _scoped(name: Optional[str]) -> str:
    return "/".join([*_CONTEXT.name_scopes, name or "t"])
