"""The recorded program: graphs of nodes, each of which applies an op to values."""

import enum
from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterator, List, Optional, Sequence, Set, Tuple, Union

import torch

from .dtypes import dtype
from .notices import user_location

Shape = Tuple[int, ...]


class ProgramError(Exception):
    """The program is not valid PopXL. Known to users as `popart.popart_exception`."""


@dataclass(frozen=True)
class Spec:
    """A value's type on one replica. `meta_shape` is the whole shape, if this is a slice of one."""

    shape: Shape
    dtype: dtype
    meta_shape: Shape = ()

    def __str__(self) -> str:
        whole = f" of {self.meta_shape}" if self.meta_shape else ""
        return f"{self.dtype.name} {self.shape}{whole}"


@dataclass(frozen=True)
class Place:
    """One of a replica's IPUs, and either its compute tiles or those reserved for transfers."""

    ipu: int = 0
    io: bool = False

    def __str__(self) -> str:
        return f"the {'IO' if self.io else 'compute'} tiles of IPU {self.ipu}"


class Flow(enum.Enum):
    """What happens to a gradient that reaches an op with no rule of its own."""

    PYTORCH = "PyTorch differentiates the op's function, running it again"
    STOPS = "it ends there, silently"
    REFUSED = "it is an error"


class Result(enum.Enum):
    """Whether an op's results may share memory with its first operand."""

    FRESH = "their own"
    VIEW = "possibly the first operand's"
    REPEATS = "possibly the first operand's, with several elements at one address"


@dataclass(frozen=True, eq=False)
class Op:
    """A plain PyTorch function, `run(*tensors, **attrs)`, and what the engine must know about it.

    Strict mode runs only these functions. Fast mode may replace one with a backend's kernel.
    """

    name: str
    run: Optional[Callable[..., Any]] = None  # None: the compiler handles the op itself
    #: `rule(tape, node, *output gradients)` gives a gradient, or None, for each leading operand.
    gradient: Union[Callable[..., Sequence[Optional["Value"]]], Flow] = Flow.STOPS
    #: `infer(*specs, **attrs)` gives the results' specs. By default, `run` does on meta tensors.
    infer: Optional[Callable[..., Sequence[Spec]]] = None
    result: Result = Result.FRESH
    #: `run` overwrites this many leading operands, and returns them as its leading results.
    #: The compiler copies an operand first if anyone could tell.
    mutates: int = 0
    #: `run` takes a list: the operand of each member of `attrs["group"]`.
    collective: bool = False
    #: An op that takes a total and then these operands, and adds the first result to the total
    #: without forming it.
    accumulating: Optional["Op"] = None
    #: `run` only reads these operands as numbers or indices, so they may stay on the host.
    host_operands: Tuple[int, ...] = ()
    #: The SDK has nothing like it.
    fast_only: bool = False
    #: It does more than give results, so it runs whenever the program says.
    has_effects: bool = False
    #: Why the SDK cannot run it, though fast mode can.
    sdk_fault: str = ""
    #: Its kernel uses IPU instructions that the SDK's simulator lacks.
    needs_hardware: bool = False

    def specs(self, operands: Sequence[Spec], attrs: Dict[str, Any]) -> Sequence[Spec]:
        if self.infer:
            return self.infer(*operands, **attrs)
        assert self.run
        metas = [torch.empty(s.shape, dtype=s.dtype.storage, device="meta") for s in operands]
        try:
            results = self.run(*metas, **attrs)
        except (RuntimeError, IndexError) as error:
            given = ", ".join(map(str, operands))
            raise ProgramError(f"{self.name} cannot take {given}: {error}") from None
        first = operands[0].dtype
        return [
            Spec(tuple(r.shape), first if r.dtype == first.storage else dtype.as_dtype(r.dtype))
            for r in ([results] if isinstance(results, torch.Tensor) else results)
        ]


@dataclass(eq=False)
class Value:
    """A tensor of one graph: an input, a constant, a variable or a node's result."""

    graph: "Graph" = field(repr=False)
    spec: Spec
    name: str = "t"
    data: Optional[torch.Tensor] = field(default=None, repr=False)  # a constant's
    handle: Any = field(default=None, repr=False)  # the API's object for this value
    place: Optional[Place] = field(default=None, repr=False)  # None until an op decides it

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> dtype:
        return self.spec.dtype


class Alias(enum.Enum):
    """How a node's result relates to its first operand, as the user's program sees it."""

    NONE = "a new tensor"
    WRITE = "the operand, overwritten"
    VIEW = "another view of the operand, or of all the operands"


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    inputs: List[Value]
    outputs: List[Value]
    attrs: Dict[str, Any]
    location: str  # the line of the user's program that made it
    alias: Alias = Alias.NONE
    callees: Tuple["Graph", ...] = ()
    by_ref: Set[int] = field(default_factory=set)  # operands that a call copies back
    after: Sequence["Node"] = ()  # ordering constraints, beyond the data's
    fault: str = ""  # why the SDK, which accepts the node when it is made, cannot compile it

    @property
    def written(self) -> List[Value]:
        indices = [0] if self.alias is Alias.WRITE else sorted(self.by_ref)
        return [self.inputs[index] for index in indices]


@dataclass(eq=False, repr=False)
class Graph:
    name: str
    inputs: List[Value] = field(default_factory=list)
    outputs: List[Value] = field(default_factory=list)
    nodes: List[Node] = field(default_factory=list)
    by_ref: Set[Value] = field(default_factory=set)
    calls: List[Node] = field(default_factory=list)  # plain calls of this graph, from anywhere
    is_branch: bool = False  # of a conditional, whose outputs cannot grow
    handle: Any = None

    def add_input(self, spec: Spec, name: str) -> Value:
        self.inputs.append(Value(self, spec, name))
        return self.inputs[-1]

    def add_output(self, value: Value) -> None:
        """Append an output, and extend every existing call to match."""
        self.outputs.append(value)
        for call in self.calls:
            call.outputs.append(Value(call.attrs["caller"], value.spec, value.name))

    def remove_output(self, value: Value) -> None:
        if self.calls:
            raise ProgramError(f"{self.name} cannot lose an output: it has been called.")
        self.outputs.remove(value)

    def add_node(self, op: Op, inputs: Sequence[Value], **attrs: Any) -> Node:
        specs = op.specs([value.spec for value in inputs], attrs)
        outputs = [Value(self, spec, op.name) for spec in specs]
        self.nodes.append(Node(op, list(inputs), outputs, attrs, user_location()))
        return self.nodes[-1]

    def reachable(self) -> Iterator["Graph"]:
        """Yield this graph and all that it calls, each once."""
        pending, seen = [self], {self}
        while pending:
            graph = pending.pop()
            yield graph
            for callee in (callee for node in graph.nodes for callee in node.callees):
                if callee not in seen:
                    seen.add(callee)
                    pending.append(callee)
