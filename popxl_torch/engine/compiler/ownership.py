"""Decides which writes may happen in place, and inserts a copy before the others.

Some operands are *consumed*: the step may overwrite their memory, now or later. These are a
mutating op's, a loop's starting values, a block's results, and values stored in a buffer that is
itself updated in place. A consumed operand is copied unless nothing else can reach its memory.
A value loaded from a slot qualifies if that slot is stored again before anything else looks at it.
"""

from typing import Dict, List, Optional, Set, Union

import torch

from ..graph import Op, Result
from ..ops.control import REMOTE_LOAD, REMOTE_STORE, REPEAT
from ..state import Buffer
from .program import Block, Register, Step
from .replicas import Sharing

COPY = Op("copy", lambda t: t.clone(memory_format=torch.contiguous_format))


def insert_copies(program: Block, sharing: Sharing, in_place: bool) -> None:
    _Memory(program, sharing, in_place).protect(program, outputs=[], pinned=set())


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
        self._lent = {self._root(store.inputs[1]) for store in stores if not self._takes(store)}

    def _root(self, register: Register) -> Register:
        """The register that first held this one's memory."""
        return self._roots.get(register, register)

    def _source(self, register: Register) -> Optional[Buffer]:
        load = self._loads.get(self._root(register))
        return load.attrs["buffer"] if load else None

    def _takes(self, store: Step) -> bool:
        """Whether a store needs memory of its own, or can merely refer to its operand's."""
        return bool({store.attrs["buffer"], self._source(store.inputs[1])} & self._mutable)

    def protect(self, block: Block, outputs: List[Register], pinned: Set[Optional[Buffer]]) -> None:
        """The block's results become `outputs`. Loads from `pinned` buffers are live around it."""
        steps, end = block.steps, len(block.steps)
        born = dict.fromkeys(block.parameters, -1)
        last: Dict[Register, int] = {}
        for place, step in enumerate(steps):
            born.update(dict.fromkeys(step.outputs, place))
            last.update(dict.fromkeys(map(self._root, step.reads()), place))
        last.update(dict.fromkeys(map(self._root, block.results), end))
        loads = [root for root in born if root in self._loads and root in last]
        copies: Dict[int, List[Step]] = {}

        def live_loads(place: int) -> List[Register]:
            return [root for root in loads if born[root] < place <= last[root]]

        def slot_is_free(root: Register, place: int) -> bool:
            buffer = self._source(root)
            rivals = {self._source(other) for other in live_loads(place) if other is not root}
            if buffer not in self._mutable or buffer in pinned | rivals:
                return False
            for index in range(born[root] + 1, end):
                if any(inner.attrs.get("buffer") is buffer for inner in steps[index].walk()):
                    store, offset = steps[index], self._loads[root].inputs[0]
                    return index >= place and store.op is REMOTE_STORE and store.inputs[0] is offset
            return False

        def consume(
            operands: List[Register], index: int, place: int, owner: Union[Register, Buffer]
        ) -> None:
            register, root = operands[index], self._root(operands[index])
            bodies = steps[place].bodies if place < end else []
            beside = operands[:index] + operands[index + 1 :]
            beside += [read for body in bodies for read in body.reads()]
            if (
                self._in_place
                and root in born
                and last[root] == place
                and root not in self._lent
                and register not in self._repeating
                and self._sharing[root] == self._sharing[owner]
                and root not in map(self._root, beside)
                and (root not in self._loads or slot_is_free(root, place))
            ):
                return
            operands[index] = Register(register.spec)
            self._sharing.separate(operands[index], self._sharing[owner])
            copies.setdefault(place, []).append(Step(COPY, [register], [operands[index]]))

        for place, step in enumerate(steps):
            for index in range(_overwritten(step)):
                consume(step.inputs, index, place, step.outputs[index])
            if step.op is REMOTE_STORE and self._takes(step):
                consume(step.inputs, 1, place, step.attrs["buffer"])
            for body in step.bodies:
                self.protect(body, step.outputs, pinned | set(map(self._source, live_loads(place))))
        for index, output in enumerate(outputs):
            consume(block.results, index, end, output)
        block.steps = [s for i, step in enumerate(steps) for s in (*copies.get(i, ()), step)]
        block.steps += copies.get(end, ())
