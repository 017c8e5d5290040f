"""The state that governs ops as they are made: the current graph, names, places and ordering."""

import functools
import itertools
import threading
from contextlib import contextmanager
from dataclasses import replace
from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    ContextManager,
    Dict,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Union,
)

from popxl_torch.engine.ir.graph import Node, Place
from popxl_torch.engine.ir.notices import user_location

from ._placement import place

if TYPE_CHECKING:
    from .graph import Graph
    from .ir import Ir

_Mode = Union[bool, str, None]


class _Hooks:
    """Functions that are shown each new op."""

    _handles = itertools.count()

    def __init__(self) -> None:
        self._hooks: Dict[int, Callable[[Node], Any]] = {}

    def register_op_created_hook(self, fn: Callable[[Node], Any]) -> int:
        handle = next(self._handles)
        self._hooks[handle] = fn
        return handle

    def remove_op_created_hook(self, handle: int) -> None:
        del self._hooks[handle]


class Context(_Hooks, threading.local):
    """Each thread has its own state, so that several can build at once."""

    def __init__(self) -> None:
        super().__init__()
        self._place = Place()
        self._destination: Optional[Place] = None  # of the copy that is being made
        self._frame_offset = 0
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
    def ipu_id(self) -> int:
        return self._place.ipu

    @property
    def io_tile_set(self) -> bool:
        return self._place.io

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
        """Give a node that was just made its place and its turn."""
        graph = self.graph
        self._locate(node)
        graph.ir._last_ipu = max(graph.ir._last_ipu, (self._destination or self._place).ipu)
        node.after = self._barrier.get(graph, ())
        if self._mode is True:
            self._barrier[graph] = [node]
        elif self._mode is False:
            self._unordered.setdefault(graph, []).append(node)
        for hook in (*self._hooks.values(), *graph._hooks.values()):
            hook(node)

    def _locate(self, node: Node) -> None:
        if self._frame_offset:
            node.location = user_location(self._frame_offset)
        if self._destination:
            for value in node.outputs:
                value.place = self._destination
            return
        try:
            place(node, self._place)
        except ValueError:
            self.graph._core.nodes.remove(node)
            raise

    @contextmanager
    def _outside_sequence(self) -> Iterator[None]:
        """Later ops of this graph do not follow those made inside, which are to be replaced."""
        graph, records = self.graph, (self._barrier, self._unordered)
        before = [list(record.get(graph, ())) for record in records]
        yield
        for record, nodes in zip(records, before):
            record.pop(graph, None)
            if nodes:
                record[graph] = nodes

    def _moving_to(self, destination: Place) -> ContextManager[None]:
        """Ops made inside take operands from anywhere, and leave their results there."""
        return self._setting("_destination", destination)

    @contextmanager
    def _setting(self, name: str, value: Any) -> Iterator[None]:
        outer = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, outer)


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
    with _CONTEXT._setting("in_sequence", mode if mode == "pass" else bool(mode)):
        yield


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
    with _CONTEXT._setting("_place", replace(_CONTEXT._place, ipu=ipu)):
        yield ipu


@contextmanager
def io_tiles() -> Iterator[None]:
    """Place ops on the tiles reserved for transfers. Placement never changes a value."""
    with _CONTEXT._setting("_place", replace(_CONTEXT._place, io=True)):
        yield


@contextmanager
def debug_context_frame_offset(i: int) -> Iterator[None]:
    """Messages about the ops made inside point `i` calls further out."""
    with _CONTEXT._setting("_frame_offset", _CONTEXT._frame_offset + i):
        yield


class _SourceLocation(NamedTuple):
    file_name: str
    line_number: int


def get_source_location(offset: int) -> _SourceLocation:
    """The line that calls this, or one `offset` calls further out."""
    file, _, line = user_location(offset).rpartition(":")
    return _SourceLocation(file, int(line))


def op_debug_context(name: Any) -> Any:
    """Decorates a function that makes ops, so that messages about them point at its caller.

    It is used bare, or called with a name, which only Graphcore's profiler shows.
    """
    if not callable(name):
        return op_debug_context

    @functools.wraps(name)
    def decorated(*args: Any, **kwargs: Any) -> Any:
        with debug_context_frame_offset(1):
            return name(*args, **kwargs)

    return decorated


def _scoped(name: Optional[str]) -> str:
    return "/".join([*_CONTEXT.name_scopes, name or "t"])
