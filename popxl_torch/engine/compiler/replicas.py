"""Finds which replicas provably hold equal values, so that those are computed and held once."""

from typing import Dict, Hashable, Iterable, Sequence, Tuple, Union

from ..ops import control
from ..ops.collectives import POSITION
from ..processes import Processes
from ..state import Buffer, Variable
from .program import Block, Register, Step

#: For each replica, the first replica of its process that holds the same value: its leader.
Leaders = Tuple[int, ...]


def _by_key(keys: Iterable[Hashable]) -> Leaders:
    first: Dict[Hashable, int] = {}
    return tuple(first.setdefault(key, replica) for replica, key in enumerate(keys))


class Sharing:
    """Assumes that all are equal, and separates replicas until nothing in the program disagrees."""

    def __init__(
        self, program: Block, variables: Sequence[Variable], processes: Processes, share: bool
    ) -> None:
        self._apart = tuple(range(processes.replicas))
        self._start = _by_key(map(processes.owner, self._apart)) if share else self._apart
        self._leaders: Dict[Union[Register, Buffer], Leaders] = {}
        for variable in variables:
            self.separate(variable.buffer, _by_key(map(variable.piece, self._apart)))
        before = None
        while share and before != self._leaders:
            before = dict(self._leaders)
            for step in program.walk():
                self._visit(step)

    def __getitem__(self, item: Union[Register, Buffer]) -> Leaders:
        return self._leaders.get(item, self._start)

    def separate(self, item: Union[Register, Buffer], *others: Leaders) -> None:
        self._leaders[item] = _by_key(zip(self[item], *others))

    def _visit(self, step: Step) -> None:
        sources = [self[register] for register in step.inputs]
        if step.op is control.REMOTE_STORE:
            self.separate(step.attrs["buffer"], *sources)
        elif step.op is control.REPEAT:
            (body,) = step.bodies
            for start, parameter, result, output in zip(
                sources, body.parameters, body.results, step.outputs
            ):
                self.separate(parameter, start, self[result])
                self.separate(output, self[parameter])
        elif step.op is control.CONDITIONAL:
            for output, *results in zip(step.outputs, *(body.results for body in step.bodies)):
                self.separate(output, *(self[result] for result in results))
        else:
            for output in step.outputs:
                self.separate(output, *self._origins(step, sources))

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
