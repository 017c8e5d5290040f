"""When each op of a pipelined block runs, and what passes between its stages."""

import enum
from typing import Container, Dict, Iterator, List, NamedTuple, Tuple

from popxl.context import get_current_context

from popxl_torch.engine.ir.aliases import Aliases
from popxl_torch.engine.ir.graph import Alias, Graph, Node, Value
from popxl_torch.engine.ir.notices import warn
from popxl_torch.engine.ops.control import HOST_LOAD, HOST_STORE
from popxl_torch.engine.ops.elementwise import IDENTITY


class Phase(enum.IntEnum):
    """The parts of a cycle, in their order."""

    LOAD = 0
    COMPUTE = 1
    STORE = 2
    COPY = 3


class Turn(NamedTuple):
    stage: int
    phase: Phase

    @property
    def rank(self) -> Tuple[int, int]:
        """Return the op's order in a cycle. A stage sends a copy before the next replaces it."""
        return self.phase, -self.stage if self.phase is Phase.COPY else self.stage

    @property
    def arrival(self) -> int:
        """Return the stage that reads the op's results for its own micro-batch."""
        return self.stage + (self.phase is Phase.COPY)


def phase_of(node: Node) -> Phase:
    """Classify a node as it is made, since later an IPU copy looks like any identity."""
    context = get_current_context()
    if node.op is IDENTITY and context._destination:
        source, destination = node.inputs[0].place, context._destination
        # What is left is a copy between the tile sets of one IPU.
        if destination == source or destination.ipu != (source or context._place).ipu:
            return Phase.COPY
    return {HOST_LOAD: Phase.LOAD, HOST_STORE: Phase.STORE}.get(node.op, Phase.COMPUTE)


class Stages:
    """The ops of one micro-batch, by stage, and those of their tensors that own storage."""

    def __init__(self, graph: Graph, turns: Dict[Node, Turn]) -> None:
        self.turns, self._graph, self._bases = turns, graph, Aliases(graph).bases
        self.count = len({turn.stage for turn in turns.values()})
        self.made = {value: turn for node, turn in turns.items() for value in node.outputs}
        used = self._bases(value for node in turns for value in node.inputs)
        self.outside = [value for value in used if value not in self.made and value.data is None]
        self.written = set(self._bases(value for node in turns for value in node.written))
        #: What a cycle may read of an earlier one.
        self.carried = list(dict.fromkeys(value for _, value in self._crossings()))

    def cycle(self, active: Container[int]) -> List[Node]:
        """Return the ops of a cycle in which these stages have a micro-batch."""
        nodes = [node for node, turn in self.turns.items() if turn.stage in active]
        return sorted(nodes, key=lambda node: self.turns[node].rank)

    def check(self, steps: int) -> None:
        numbers = sorted({turn.stage for turn in self.turns.values()})
        if not numbers or numbers != list(range(self.count)):
            raise ValueError(
                f"Number the stages from 0 without gaps. Those with ops are {numbers}."
            )
        computing = {turn.stage for turn in self.turns.values() if turn.phase is Phase.COMPUTE}
        if idle := set(numbers) - computing:
            raise ValueError(
                f"Stage {min(idle)} needs an op besides host transfers and IPU copies."
            )
        if steps < 2 * self.count:
            raise ValueError(
                f"A pipeline of {self.count} stages needs at least {2 * self.count} steps, "
                f"not {steps}."
            )
        for value in filter(self.made.__contains__, self._graph.outputs):
            raise ValueError(f"{value.name!r} ends with the pipeline, so it cannot be an output.")
        for node, value in self._crossings():
            self._check_read(node, value)

    def _crossings(self) -> Iterator[Tuple[Node, Value]]:
        """Yield each read of a copy, or of a tensor that another stage made."""
        for node, turn in self.turns.items():
            for value in self._bases(node.inputs):
                maker = self.made.get(value)
                if maker and (maker.stage != turn.stage or maker.phase is Phase.COPY):
                    yield node, value

    def _check_read(self, node: Node, value: Value) -> None:
        reader, maker = self.turns[node], self.made[value]
        # A view reads nothing, and one stage's copies follow each other within the cycle.
        if reader.stage == maker.arrival or node.alias is Alias.VIEW or reader == maker:
            return
        stash = f"pipeline.stash_and_restore_tensor(t, from_stage={maker.arrival})"
        if reader.stage < maker.arrival:
            fix = f"Use it in stage {maker.arrival}, or in a later one through {stash}"
        elif reader.stage == maker.arrival + 1:
            fix = f"Pass it on with copy_to_ipu in stage {maker.arrival}, or read {stash}"
        else:
            fix = f"Read {stash}"
        origin = "a copy that arrives in" if maker.phase is Phase.COPY else "made in"
        warn(
            f"{node.op.name} at {node.location} is in stage {reader.stage}, but {value.name!r} is "
            f"{origin} stage {maker.arrival}. It gets the newest value, which is another "
            f"micro-batch's. {fix}.",
            node.location,
        )
