"""`Engine`: continuous batching of requests over the slots of one loaded model."""

from collections import deque
from dataclasses import dataclass, field
from typing import Deque, Dict, Generator, Iterator, List, Optional, Sequence, Tuple, Union

import numpy as np

from podtune.console import counted
from podtune.errors import InputError, RunError
from podtune.generation.beams import BeamSearch
from podtune.generation.request import Options, Request, RequestBuilder
from podtune.generation.sampling import Sampler
from podtune.generation.slots import Slots
from podtune.generation.text import Continuation, Token
from podtune.job import Job, typical_length
from podtune.programs.generation import CHUNKS, SEQUENCES_IN_CHUNK, GenerationProgram


@dataclass
class _Running:
    search: Union[Sampler, BeamSearch]
    reserved: List[int]  # A slot for each beam, all on one copy of the model.
    unread: List[int]  # What is left of its prompt.
    #: For the next step: each live beam's slot and token, and the slots to fork beforehand.
    tokens: Dict[int, int] = field(default_factory=dict)
    parents: Dict[int, int] = field(default_factory=dict)


class Engine:
    """Requests join and leave between any two steps, and start in the order of their arrival.

    It is not thread-safe. Every process of a job must make the same calls in the same order.
    """

    def __init__(self, program: GenerationProgram) -> None:
        self._program, self._slots = program, Slots(program)
        self._waiting: Dict[Continuation, Request] = {}
        self._running: Dict[Continuation, _Running] = {}

    @classmethod
    def load(
        cls, job: Job, builder: RequestBuilder, options: Options, requests: Sequence[Request] = ()
    ) -> "Engine":
        """Load the weights, with slots for `options.batch_size` requests of those options.

        Given all the `requests` that it will get, it makes the cache no larger than they need.
        """
        decoding, copies = builder.decoding(options), job.config.execution.data_parallel
        batch_size, beams = -(-options.batch_size // copies) * copies, decoding.num_beams
        length = typical_length(job.config, decoding.max_new_tokens or decoding.max_length)
        needs = (max(request.rules.longest, len(request.token_ids)) for request in requests)
        capacity = max(needs, default=builder.capacity)
        job = job.fit(
            "generate",
            batch_size=batch_size,
            num_beams=beams,
            sequence_length=min(length, capacity),
            max_context=capacity,
        )
        job.announce()
        sizes = {"slots": batch_size * beams, "capacity": capacity, "beams": beams}
        return cls(job.load(lambda: GenerationProgram(job.config, job.device, **sizes)))

    def close(self) -> None:
        self._program.__exit__(None, None, None)

    def submit(self, request: Request) -> Continuation:
        """Queue a request, and return the continuation to which `step` will add its tokens."""
        beams, room = request.rules.decoding.num_beams, self._slots.per_copy
        if beams > room:
            raise InputError(
                f"The model was loaded with room for {counted(room, 'beam')}, not {beams}. "
                f"Pass num_beams={beams} to podtune.load."
            )
        if not self._slots.could_hold(beams, request.rules.longest):
            raise InputError(
                f"The model was loaded with no room for {beams} beams of {request.rules.longest:,} "
                f"tokens. Pass num_beams={beams} to podtune.load."
            )
        continuation = Continuation()
        self._waiting[continuation] = request
        return continuation

    def step(self) -> None:
        """Start the waiting requests that fit, and take one step of the running ones.

        Those that are decoding get a token each. The others read on in their prompts, the oldest
        first, as far as one chunk goes.

        A request whose logits are not finite ends alone, with an error. If the step itself raises,
        as on Ctrl-C, the cache is in doubt: all running requests end, and the engine stays usable.
        """
        try:
            while self._waiting and self._start_oldest():
                pass
            if self._running:
                self._extend()
        except BaseException as cause:
            cut_short, self._running = self._running, {}
            self._slots = Slots(self._program)
            for continuation in cut_short:
                self._end(continuation, RunError(f"Generation was cut short by {cause!r}."))
            raise

    def cancel(self, continuation: Continuation) -> None:
        """End a request and free its slots, unless it has already ended."""
        if not continuation.is_done:
            self._end(continuation)

    def stream(
        self, requests: Sequence[Request], batch_size: int
    ) -> Generator[Tuple[str, Iterator[Token]], None, None]:
        """Yield each request's prompt and tokens, with at most `batch_size` submitted at a time.

        Reading the tokens takes the steps, so read each to its end. Closing cancels the rest.
        """
        unsent = deque(requests)
        unread: Deque[Continuation] = deque()
        unfinished: List[Continuation] = []

        def submit_more() -> None:
            unfinished[:] = [each for each in unfinished if not each.is_done]
            while unsent and len(unfinished) < batch_size:
                unfinished.append(self.submit(unsent.popleft()))
                unread.append(unfinished[-1])

        def read(continuation: Continuation) -> Iterator[Token]:
            while continuation.tokens or not continuation.is_done:
                if continuation.tokens:
                    yield continuation.tokens.popleft()
                    continue
                if unsent:
                    submit_more()
                self.step()
            if continuation.error:
                raise continuation.error

        try:
            for request in requests:
                submit_more()
                yield request.prompt, read(unread.popleft())
        finally:
            for continuation in unfinished:
                self.cancel(continuation)

    def _start_oldest(self) -> bool:
        """Return whether it fitted. No other may overtake it, or a wide search could starve."""
        continuation, request = next(iter(self._waiting.items()))
        beams = request.rules.decoding.num_beams
        reserved = self._slots.take(beams, request.rules.longest)
        if reserved:
            search = (BeamSearch if beams > 1 else Sampler)(request.rules, request.seed)
            unread = self._slots.start(reserved[0], request.token_ids, request.reuses_cache)
            self._running[continuation] = _Running(search, reserved, unread)
            del self._waiting[continuation]
        return bool(reserved)

    def _extend(self) -> None:
        additions: Dict[int, Union[int, List[int]]] = {}
        parents: Dict[int, int] = {}
        for running in self._running.values():
            additions.update(running.tokens)
            parents.update(running.parents)
        room = max(CHUNKS) - min(len(additions), SEQUENCES_IN_CHUNK)
        for running in self._running.values():
            if chunk := running.unread[:room]:
                additions[running.reserved[0]], room = chunk, room - len(chunk)
                del running.unread[: len(chunk)]
        self._slots.fork(parents)
        logits = self._slots.extend(additions)
        for continuation, running in list(self._running.items()):
            if not running.unread:
                slots = list(running.tokens) or running.reserved[:1]
                self._advance(continuation, slots, [logits[slot] for slot in slots])

    def _advance(
        self, continuation: Continuation, slots: List[int], logits: List[np.ndarray]
    ) -> None:
        """Choose a request's next tokens from the logits of its beams, which lie in `slots`."""
        running = self._running[continuation]
        try:
            final, beams = running.search.advance(logits)
        except RunError as error:
            self._end(continuation, error)
            return
        continuation.tokens += final
        running.tokens, running.parents = {}, {}
        parents = [slots[row] for row, _ in beams]
        spare = [slot for slot in running.reserved if slot not in parents]
        for slot, (_, token) in zip(parents, beams):
            if slot in running.tokens:  # A beam's first child stays, and the others need a slot.
                parent, slot = slot, spare.pop(0)
                running.parents[slot] = parent
            running.tokens[slot] = token
        if not beams:
            self._end(continuation)

    def _end(self, continuation: Continuation, error: Optional[RunError] = None) -> None:
        continuation.error, continuation.is_done = error, True
        self._waiting.pop(continuation, None)
        if running := self._running.pop(continuation, None):
            self._slots.release(running.reserved)
