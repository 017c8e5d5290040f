"""Finds which replicas provably hold equal values, so that those are computed and held once."""

import functools
from collections import OrderedDict
from typing import Dict, FrozenSet, Hashable, Iterable, List, Optional, Sequence, Tuple, Union

from ..ops import control
from ..ops.collectives import POSITION
from ..processes import Processes
from ..state import Buffer, Grouping, Variable
from .program import Block, Register, Step

#: For each replica, the first replica of its process that holds the same value: its leader.
Leaders = Tuple[int, ...]


def _by_key(keys: Iterable[Hashable]) -> Leaders:
    first: Dict[Hashable, int] = {}
    return tuple(first.setdefault(key, replica) for replica, key in enumerate(keys))


@functools.lru_cache(maxsize=256)
def _joined(leaders: Leaders, groupings: FrozenSet[Grouping]) -> Leaders:
    """The finest division that keeps together both those with one leader and each group."""
    keys = list(leaders)
    for grouping in groupings:
        for group in range(grouping.count):
            merged = {keys[member] for member in grouping.members(group)}
            keys = [min(merged) if key in merged else key for key in keys]
    return _by_key(keys)


class Sharing:
    """Assumes that all are equal, and separates replicas until nothing in the program disagrees."""

    def __init__(
        self, program: Block, variables: Sequence[Variable], processes: Processes, share: bool
    ) -> None:
        self._apart = tuple(range(processes.replicas))
        self._start = _by_key(map(processes.owner, self._apart)) if share else self._apart
        self._leaders: Dict[Union[Register, Buffer], Leaders] = {}
        self._readers: Dict[Union[Register, Buffer], List[Step]] = {}
        self._enclosing: Dict[Step, Optional[Step]] = {}  # the innermost conditional
        self._groupings: Dict[Step, FrozenSet[Grouping]] = {}  # that a conditional's branches use
        self._pending: OrderedDict[Step, None] = OrderedDict()
        self._survey(program, conditionals=[])
        for variable in variables:
            self.separate(variable.buffer, _by_key(map(variable.piece, self._apart)))
        while share and self._pending:
            self._visit(self._pending.popitem(last=False)[0])

    def __getitem__(self, item: Union[Register, Buffer]) -> Leaders:
        return self._leaders.get(item, self._start)

    def separate(self, item: Union[Register, Buffer], *others: Leaders) -> None:
        leaders = _by_key(zip(self[item], *others))
        if leaders != self[item]:
            self._leaders[item] = leaders
            self._pending.update(dict.fromkeys(self._readers.get(item, ())))

    def parties(self, conditional: Optional[Step]) -> Leaders:
        """Divides the replicas into those that take a conditional's branches together.

        They hold one condition, or must agree because a collective in a branch joins them.
        Within the branches, two parties share nothing that either computes.
        """
        if conditional is None:
            return (0,) * len(self._apart)
        own = _joined(self[conditional.inputs[0]], self._groupings[conditional])
        return _by_key(zip(own, self.parties(self._enclosing[conditional])))

    def _survey(self, block: Block, conditionals: List[Step]) -> None:
        for step in block.steps:
            self._pending[step] = None
            self._enclosing[step] = conditionals[-1] if conditionals else None
            read: List[Union[Register, Buffer]] = [*step.inputs]
            read += [conditional.inputs[0] for conditional in conditionals]
            read += [step.attrs["buffer"]] if step.op is control.REMOTE_LOAD else []
            read += [result for body in step.bodies for result in body.results]
            for item in read:
                self._readers.setdefault(item, []).append(step)
            branches = step.op is control.CONDITIONAL
            if branches:
                collectives = (inner for inner in step.walk() if inner.op.collective)
                self._groupings[step] = frozenset(inner.attrs["group"] for inner in collectives)
            for body in step.bodies:
                self._survey(body, [*conditionals, step] if branches else conditionals)

    def _visit(self, step: Step) -> None:
        sources = [self[register] for register in step.inputs]
        parties = self.parties(step if step.op is control.CONDITIONAL else self._enclosing[step])
        if step.op is control.REMOTE_STORE:
            self.separate(step.attrs["buffer"], parties, *sources)
        elif step.op is control.REPEAT:
            (body,) = step.bodies
            for start, parameter, result, output in zip(
                sources, body.parameters, body.results, step.outputs
            ):
                self.separate(parameter, parties, start, self[result])
                self.separate(output, self[parameter])
        elif step.op is control.CONDITIONAL:
            for output, *results in zip(step.outputs, *(body.results for body in step.bodies)):
                self.separate(output, parties, *(self[result] for result in results))
        else:
            for output in step.outputs:
                self.separate(output, parties, *self._origins(step, sources))

    def _origins(self, step: Step, sources: Sequence[Leaders]) -> Sequence[Leaders]:
        if step.op is control.HOST_LOAD:
            return [self._apart]
        if step.op is control.REMOTE_LOAD:
            return [*sources, self[step.attrs["buffer"]]]
        if step.op is POSITION:
            return [_by_key(map(step.attrs["group"].position, self._apart))]
        if step.op.collective:
            peers = map(step.attrs["group"].peers, self._apart)
            return [_by_key(tuple(sources[0][peer] for peer in group) for group in peers)]
        return sources
