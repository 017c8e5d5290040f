"""Find which replicas provably hold equal values, so that those are computed and held once."""

import functools
from collections import OrderedDict
from dataclasses import dataclass
from typing import Dict, FrozenSet, Hashable, Iterable, List, Optional, Sequence, Tuple, Union

from ..comms.processes import Processes
from ..ir.state import Buffer, Grouping, Variable
from ..ops import control
from ..ops.collectives import POSITION
from .program import Block, Register, Step

#: For each replica, the first replica of its process that holds the same value: its leader.
Leaders = Tuple[int, ...]
_Holder = Union[Register, Buffer]


@dataclass(eq=False)
class _Flow:
    """A dependency: replicas that differ in any source may differ in the targets."""

    step: Step
    sources: Sequence[_Holder]
    targets: Sequence[_Holder]


def _flows(step: Step) -> List[_Flow]:
    if step.op is control.REMOTE_STORE:
        return [_Flow(step, step.inputs, [step.attrs["buffer"]])]
    if step.op is control.REMOTE_LOAD:
        return [_Flow(step, [*step.inputs, step.attrs["buffer"]], step.outputs)]
    if step.op is control.REPEAT:
        (body,) = step.bodies
        ends = zip(zip(step.inputs, body.results), zip(body.parameters, step.outputs))
        return [_Flow(step, sources, targets) for sources, targets in ends]
    if step.op is control.CONDITIONAL:
        results = zip(*(body.results for body in step.bodies))
        return [_Flow(step, sources, [output]) for sources, output in zip(results, step.outputs)]
    return [_Flow(step, step.inputs, step.outputs)]


def _by_key(keys: Iterable[Hashable]) -> Leaders:
    first: Dict[Hashable, int] = {}
    return tuple(first.setdefault(key, replica) for replica, key in enumerate(keys))


@functools.lru_cache(maxsize=256)
def _merged(leaders: Leaders, groupings: FrozenSet[Grouping]) -> Leaders:
    """Return the finest partition that separates no group, and no replicas with one leader."""
    keys = list(leaders)
    for grouping in groupings:
        for group in range(grouping.count):
            merged = {keys[member] for member in grouping.members(group)}
            keys = [min(merged) if key in merged else key for key in keys]
    return _by_key(keys)


class Sharing:
    """Each value's leaders: a fixed point that starts from all replicas being equal."""

    def __init__(
        self, program: Block, variables: Sequence[Variable], processes: Processes, share: bool
    ) -> None:
        self._apart = tuple(range(processes.replicas))
        self._start = _by_key(map(processes.owner, self._apart)) if share else self._apart
        self._leaders: Dict[_Holder, Leaders] = {}
        self._readers: Dict[_Holder, List[_Flow]] = {}
        self._enclosing: Dict[Step, Optional[Step]] = {}  # the innermost conditional
        self._groupings: Dict[Step, FrozenSet[Grouping]] = {}  # that a conditional's branches use
        self._pending: OrderedDict[_Flow, None] = OrderedDict()
        self._survey(program, conditionals=[])
        for variable in variables:
            self.separate(variable.buffer, _by_key(map(variable.piece, self._apart)))
        while share and self._pending:
            self._follow(self._pending.popitem(last=False)[0])

    def __getitem__(self, item: _Holder) -> Leaders:
        return self._leaders.get(item, self._start)

    def separate(self, item: _Holder, *others: Leaders) -> None:
        leaders = _by_key(zip(self[item], *others))
        if leaders != self[item]:
            self._leaders[item] = leaders
            self._pending.update(dict.fromkeys(self._readers.get(item, ())))

    def parties(self, conditional: Optional[Step]) -> Leaders:
        """Divide the replicas into parties, each of which takes a conditional's branch together.

        They hold one condition, or must agree because a collective in a branch joins them.
        Within the branches, two parties share nothing that either computes.
        """
        if conditional is None:
            return (0,) * len(self._apart)
        own = _merged(self[conditional.inputs[0]], self._groupings[conditional])
        return _by_key(zip(own, self.parties(self._enclosing[conditional])))

    def _survey(self, block: Block, conditionals: List[Step]) -> None:
        conditions = [conditional.inputs[0] for conditional in conditionals]
        for step in block.steps:
            self._enclosing[step] = conditionals[-1] if conditionals else None
            if step.op is control.CONDITIONAL:
                collectives = (inner for inner in step.walk() if inner.op.collective)
                self._groupings[step] = frozenset(inner.attrs["group"] for inner in collectives)
            for flow in _flows(step):
                self._pending[flow] = None
                deciding = step.inputs if step.op is control.CONDITIONAL else []
                for item in (*flow.sources, *conditions, *deciding):
                    self._readers.setdefault(item, []).append(flow)
            for body in step.bodies:
                self._survey(body, conditionals + [step] * (step.op is control.CONDITIONAL))

    def _follow(self, flow: _Flow) -> None:
        step = flow.step
        parties = self.parties(step if step.op is control.CONDITIONAL else self._enclosing[step])
        origins = self._origins(step, [self[source] for source in flow.sources])
        for target in flow.targets:
            self.separate(target, parties, *origins)

    def _origins(self, step: Step, sources: Sequence[Leaders]) -> Sequence[Leaders]:
        if step.op is control.HOST_LOAD:
            return [self._apart]
        if step.op is POSITION:
            return [_by_key(map(step.attrs["group"].position, self._apart))]
        if step.op.collective:
            peers = map(step.attrs["group"].peers, self._apart)
            return [_by_key(tuple(sources[0][peer] for peer in group) for group in peers)]
        return sources
