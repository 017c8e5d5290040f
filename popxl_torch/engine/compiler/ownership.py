"""Decide which writes may happen in place, and insert a copy before the others.

Some operands are *consumed*: the step may overwrite their memory, now or later. These are a
mutating op's, a loop's starting values, a block's results, and values stored in a buffer that is
itself updated in place. A consumed operand is copied unless nothing else can reach its memory.
A value loaded from a slot qualifies if that slot is stored again before anything else looks at it.
"""

from typing import Counter, Dict, List, Mapping, Optional, Set, Union

import torch

from ..ir.graph import Op, Result
from ..ir.state import Buffer
from ..ops.control import REMOTE_LOAD, REMOTE_STORE, REPEAT
from .program import Block, Register, Step
from .replicas import Sharing

COPY = Op("copy", lambda t: t.clone(memory_format=torch.contiguous_format))

#: For each buffer, how many of the values that a block has loaded from it are still to be read.
_LiveLoads = Mapping[Optional[Buffer], int]


def insert_copies(program: Block, sharing: Sharing, in_place: bool) -> None:
    _Memory(program, sharing, in_place).insert_copies(program, outputs=[], around=[])


def _overwritten(step: Step) -> int:
    return len(step.inputs) if step.op is REPEAT else step.op.mutates


class _Memory:
    def __init__(self, program: Block, sharing: Sharing, in_place: bool) -> None:
        self._sharing, self._in_place = sharing, in_place
        self._roots: Dict[Register, Register] = {}
        self._repeating: Set[Register] = set()
        self._loads: Dict[Register, Step] = {}
        self._mutable: Set[Buffer] = set()  # their slots may be overwritten, so own their memory
        for step in program.walk():
            if step.op is REMOTE_LOAD:
                self._loads[step.outputs[0]] = step
            if step.op.result is not Result.FRESH:
                self._roots.update(dict.fromkeys(step.outputs, self._root(step.inputs[0])))
                if step.op.result is Result.REPEATS or step.inputs[0] in self._repeating:
                    self._repeating.update(step.outputs)
            if in_place:
                sources = map(self._source, step.inputs[: _overwritten(step)])
                self._mutable.update(buffer for buffer in sources if buffer)
        stores = [step for step in program.walk() if step.op is REMOTE_STORE]
        self._mutable &= {store.attrs["buffer"] for store in stores}
        self._shared_with_buffer = {
            self._root(store.inputs[1]) for store in stores if not self._needs_own_memory(store)
        }

    def _root(self, register: Register) -> Register:
        """Return the register that first held this one's memory."""
        return self._roots.get(register, register)

    def _source(self, register: Register) -> Optional[Buffer]:
        load = self._loads.get(self._root(register))
        return load.attrs["buffer"] if load else None

    def _needs_own_memory(self, store: Step) -> bool:
        """Return whether a store needs memory of its own, and cannot share its operand's."""
        return bool({store.attrs["buffer"], self._source(store.inputs[1])} & self._mutable)

    def _next_uses(self, steps: List[Step]) -> Dict[Register, int]:
        """Return, for each loaded value, the index of the next step that uses its buffer."""
        upcoming: Dict[Buffer, int] = {}
        uses = {}
        for place, step in reversed(list(enumerate(steps))):
            if step.op is REMOTE_LOAD and step.attrs["buffer"] in upcoming:
                uses[step.outputs[0]] = upcoming[step.attrs["buffer"]]
            upcoming.update({s.attrs["buffer"]: place for s in step.walk() if "buffer" in s.attrs})
        return uses

    def insert_copies(
        self, block: Block, outputs: List[Register], around: List[_LiveLoads]
    ) -> None:
        """Insert a block's copies. Its results become `outputs`, and `around` encloses it."""
        steps, end = block.steps, len(block.steps)
        born = dict.fromkeys(block.parameters, -1)
        last: Dict[Register, int] = {}
        for place, step in enumerate(steps):
            born.update(dict.fromkeys(step.outputs, place))
            last.update(dict.fromkeys(map(self._root, step.reads()), place))
        last.update(dict.fromkeys(map(self._root, block.results), end))
        next_uses = self._next_uses(steps)
        live: Counter[Optional[Buffer]] = Counter()
        expiring: Dict[int, List[Buffer]] = {}
        copies: Dict[int, List[Step]] = {}

        def slot_is_free(root: Register, place: int) -> bool:
            buffer = self._source(root)
            rivals = live[buffer] - 1 + sum(outer[buffer] for outer in around)
            if buffer not in self._mutable or rivals or next_uses.get(root, -1) < place:
                return False
            store = steps[next_uses[root]]
            return store.op is REMOTE_STORE and store.inputs[0] is self._loads[root].inputs[0]

        def consume(
            operands: List[Register], owners: Mapping[int, Union[Register, Buffer]], place: int
        ) -> None:
            bodies = steps[place].bodies if place < end else []
            readers = Counter(map(self._root, operands))
            readers.update(self._root(read) for body in bodies for read in body.reads())
            for index, owner in owners.items():
                register, root = operands[index], self._root(operands[index])
                if (
                    self._in_place
                    and root in born
                    and last[root] == place
                    and root not in self._shared_with_buffer
                    and register not in self._repeating
                    and self._sharing[root] == self._sharing[owner]
                    and readers[root] == 1
                    and (root not in self._loads or slot_is_free(root, place))
                ):
                    continue
                readers[root] -= 1
                operands[index] = Register(register.spec)
                self._sharing.separate(operands[index], self._sharing[owner])
                copies.setdefault(place, []).append(Step(COPY, [register], [operands[index]]))

        for place, step in enumerate(steps):
            if _overwritten(step):
                consume(step.inputs, dict(enumerate(step.outputs[: _overwritten(step)])), place)
            if step.op is REMOTE_STORE and self._needs_own_memory(step):
                consume(step.inputs, {1: step.attrs["buffer"]}, place)
            for body in step.bodies:
                self.insert_copies(body, step.outputs, [*around, live])
            live.subtract(expiring.get(place, ()))
            if step.op is REMOTE_LOAD and step.outputs[0] in last:
                live[step.attrs["buffer"]] += 1
                expiring.setdefault(last[step.outputs[0]], []).append(step.attrs["buffer"])
        consume(block.results, dict(enumerate(outputs)), end)
        block.steps = [s for i, step in enumerate(steps) for s in (*copies.get(i, ()), step)]
        block.steps += copies.get(end, ())
