"""Running any number of prompts through a program's few slots."""

from collections import defaultdict, deque
from typing import Callable, DefaultDict, Deque, Dict, Iterator, NamedTuple, Sequence

import numpy as np

from podtune.generation.sampling import Sampler, Token
from podtune.programs.generation import GenerationProgram


class _Job(NamedTuple):
    prompt_index: int
    sampler: Sampler


class Scheduler:
    """Computes on demand. A slot takes the next prompt as soon as its own has finished."""

    def __init__(
        self,
        program: GenerationProgram,
        slots: int,
        prompts: Sequence[Sequence[int]],
        make_sampler: Callable[[int], Sampler],
    ) -> None:
        self._program = program
        self._make_sampler = make_sampler
        self._waiting = deque(enumerate(prompts))
        self._free_slots = deque(range(slots))
        self._jobs: Dict[int, _Job] = {}
        self._newest: Dict[int, int] = {}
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
        if self._waiting and self._free_slots:
            slot = self._free_slots.popleft()
            index, prompt = self._waiting.popleft()
            self._jobs[slot] = _Job(index, self._make_sampler(index))
            self._extend(slot, self._program.prefill(slot, prompt))
        else:
            newest, self._newest = self._newest, {}
            for slot, logits in self._program.decode(newest).items():
                self._extend(slot, logits)

    def _extend(self, slot: int, logits: np.ndarray) -> None:
        job = self._jobs[slot]
        token = job.sampler.choose(logits)
        self._unread[job.prompt_index].append(token)
        if token.finish_reason:
            self._free_slots.append(slot)
        else:
            self._newest[slot] = token.id
