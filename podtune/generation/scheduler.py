"""Running any number of prompts through a program's few slots."""

from collections import defaultdict, deque
from typing import (
    Callable,
    DefaultDict,
    Deque,
    Dict,
    Iterator,
    List,
    NamedTuple,
    Protocol,
    Sequence,
    Tuple,
)

import numpy as np

from podtune.generation.rules import Token
from podtune.programs.generation import GenerationProgram


class Step(NamedTuple):
    #: Tokens that are now sure to be in the result.
    settled: Sequence[Token]
    #: Each sequence that goes on: the row of logits that it came from, and its new token.
    moves: Sequence[Tuple[int, int]]


class Search(Protocol):
    def advance(self, logits: Sequence[np.ndarray]) -> Step:
        """Takes the logits after the prompt, and from then on a row for each move."""


class _Job(NamedTuple):
    prompt_index: int
    search: Search
    lane: Sequence[int]
    slots: List[int]  # Those of its lane that hold its sequences, in the order of its moves.


def slots_for(prompts: int, beams: int, copies: int) -> int:
    """How many slots it takes to decode some prompts together, on `copies` of a model."""
    return -(-prompts // copies) * copies * beams


def lanes_of(slots: int, beams: int, copies: int) -> List[Sequence[int]]:
    """The slots, in sets that each serve one prompt. A set lies on one copy; copies take turns."""
    stride = beams * copies
    starts = range(0, slots - stride + 1, stride)
    return [
        range(start + copy, start + stride, copies) for start in starts for copy in range(copies)
    ]


class Scheduler:
    """Computes on demand. A lane takes the next prompt as soon as its own has finished."""

    def __init__(
        self,
        program: GenerationProgram,
        lanes: Sequence[Sequence[int]],
        prompts: Sequence[Sequence[int]],
        make_search: Callable[[int], Search],
    ) -> None:
        self._program = program
        self._make_search = make_search
        self._waiting = deque(enumerate(prompts))
        self._free_lanes = deque(lanes)
        self._jobs: List[_Job] = []
        self._newest: Dict[int, int] = {}
        self._parents: Dict[int, int] = {}
        self._unread: DefaultDict[int, Deque[Token]] = defaultdict(deque)

    def continuation(self, prompt_index: int) -> Iterator[Token]:
        """One prompt's new tokens as they come. Those of its neighbours are kept for later."""
        unread = self._unread[prompt_index]
        while True:
            while not unread:
                self._advance()
            token = unread.popleft()
            yield token
            if token.finish_reason:
                del self._unread[prompt_index]
                return

    def _advance(self) -> None:
        if self._waiting and self._free_lanes:
            lane, (index, prompt) = self._free_lanes.popleft(), self._waiting.popleft()
            job = _Job(index, self._make_search(index), lane, [lane[0]])
            self._extend(job, [self._program.prefill(lane[0], prompt)])
            return
        if self._parents:
            self._program.fork(self._parents)
        logits, jobs = self._program.decode(self._newest), self._jobs
        self._jobs, self._newest, self._parents = [], {}, {}
        for job in jobs:
            self._extend(job, [logits[slot] for slot in job.slots])

    def _extend(self, job: _Job, logits: Sequence[np.ndarray]) -> None:
        """A sequence's first child stays in its slot. Others take those of sequences that ended."""
        settled, moves = job.search.advance(logits)
        self._unread[job.prompt_index] += settled
        if not moves:
            self._free_lanes.append(job.lane)
            return
        parents = [job.slots[row] for row, _ in moves]
        spare = (slot for slot in job.lane if slot not in parents)
        slots: List[int] = []
        for parent, (_, token) in zip(parents, moves):
            slot = next(spare) if parent in slots else parent
            if slot != parent:
                self._parents[slot] = parent
            self._newest[slot] = token
            slots.append(slot)
        self._jobs.append(job._replace(slots=slots))
