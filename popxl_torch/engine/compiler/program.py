"""The compiler's form of a program: nested blocks of steps over registers assigned once."""

from dataclasses import dataclass, field
from typing import Any, Callable, Dict, Iterator, List, Optional, Set, Tuple

from torch import Tensor

from ..backends.protocol import Kernel
from ..ir.graph import Op, Spec
from ..ops.autograd import label


@dataclass(eq=False)
class Register:
    spec: Spec
    constant: Optional[Tensor] = None


@dataclass(eq=False)
class Step:
    """An op, or a loop or a branch, whose `bodies` may read any register that precedes them."""

    op: Op
    inputs: List[Register]
    outputs: List[Register]
    attrs: Dict[str, Any] = field(default_factory=dict)
    bodies: List["Block"] = field(default_factory=list)
    location: str = ""  # the line of the user's program behind it, if there is one
    graphs: Tuple[str, ...] = ()  # the names of the graph that held it and its callers, main first
    kernel: Optional[Kernel] = None  # None for the op's plain form
    is_captured: bool = False  # of a loop
    obstacle: str = ""  # why fast mode has not captured a loop

    @property
    def label(self) -> str:
        return label(self.op, self.attrs)

    @property
    def run(self) -> Callable[..., Any]:
        function = (self.kernel or self.op).run
        assert function
        return function

    @property
    def host_operands(self) -> Tuple[int, ...]:
        return (self.kernel or self.op).host_operands

    def walk(self) -> Iterator["Step"]:
        yield self
        for body in self.bodies:
            yield from body.walk()

    def reads(self) -> Set[Register]:
        return set(self.inputs).union(*(body.reads() for body in self.bodies))


@dataclass(eq=False)
class Block:
    """A sequence of steps. In a loop, its `results` become its `parameters` in the next round."""

    parameters: List[Register] = field(default_factory=list)
    steps: List[Step] = field(default_factory=list)
    results: List[Register] = field(default_factory=list)

    def walk(self) -> Iterator[Step]:
        for step in self.steps:
            yield from step.walk()

    def blocks(self) -> List["Block"]:
        return [self] + [body for step in self.walk() for body in step.bodies]

    def reads(self) -> Set[Register]:
        return set(self.results).union(*(step.reads() for step in self.steps))

    def rename(self, names: Dict[Register, Register]) -> None:
        """Replace each read of a key of `names` with a read of its value."""
        for block in self.blocks():
            block.results = [names.get(register, register) for register in block.results]
            for step in block.steps:
                step.inputs = [names.get(register, register) for register in step.inputs]
