"""`Engine`: continuous batching of requests over the slots of one loaded model."""

import threading
from collections import deque
from typing import (
    Any,
    Deque,
    Dict,
    Generator,
    Iterator,
    List,
    NamedTuple,
    Optional,
    Sequence,
    Tuple,
)

from podtune.console import counted
from podtune.errors import InputError, RunError
from podtune.generation.drafts import Drafter, ModelDrafter, NgramDrafter, Wish
from podtune.generation.request import Options, Request, RequestBuilder
from podtune.generation.running import Running
from podtune.generation.slots import Slots
from podtune.generation.text import Continuation, Token
from podtune.job import Job, typical_length
from podtune.programs.generation import CHUNKS, SEQUENCES_IN_CHUNK, GenerationProgram

_CHEAP_ROWS = 8  # A step of so many tokens takes little longer than a step of one.


class Occupancy(NamedTuple):
    waiting: int
    running: int
    free_slots: int


class Room(NamedTuple):
    """What a model is loaded for, in the words of a `Workload`."""

    batch_size: int
    num_beams: int
    max_context: int
    sequence_length: int

    @classmethod
    def for_requests(
        cls, job: Job, builder: RequestBuilder, options: Options, requests: Sequence[Request] = ()
    ) -> "Room":
        decoding, copies = builder.decoding(options), job.config.execution.data_parallel
        length = typical_length(job.config, decoding.max_new_tokens or decoding.max_length)
        needs = (max(request.rules.longest, len(request.token_ids)) for request in requests)
        capacity = max(needs, default=builder.capacity)
        length = capacity if requests else min(length, capacity)
        return cls(-(-options.batch_size // copies) * copies, decoding.num_beams, capacity, length)


def load_programs(job: Job, room: Room) -> Tuple[GenerationProgram, Optional[Drafter]]:
    work, beams = room._asdict(), room.num_beams
    sizes = {"slots": room.batch_size * beams, "capacity": room.max_context, "beams": beams}
    small, guesses = job.open_draft(), job.draft_tokens
    drafter: Optional[Drafter] = NgramDrafter() if guesses else None
    if small:  # First, so that the large model is fitted to the memory that is left.
        drafter = ModelDrafter(small.fit("generate", **work), job, **sizes)
    job = job.fit("generate", **work)
    job.announce()
    if guesses:
        sizes["checks"] = max(_CHEAP_ROWS, guesses + 1)
    return job.load(lambda: GenerationProgram(job.config, job.device, **sizes)), drafter


class Engine:
    """Requests join and leave between any two steps.

    Threads may share it through `stream`, or else one thread owns it and calls `step`. Every
    process of a job must make the same calls in the same order.
    """

    def __init__(
        self, program: GenerationProgram, drafter: Optional[Drafter] = None, draft_tokens: int = 0
    ) -> None:
        self._program, self._slots = program, Slots(program)
        self._drafter, self._draft_tokens = drafter, draft_tokens
        self._waiting: Deque[Tuple[Continuation, Request]] = deque()
        self._running: Dict[Continuation, Running] = {}
        self._is_stepping, self._is_closed, self._stepped = False, False, threading.Condition()

    @classmethod
    def load(
        cls, job: Job, builder: RequestBuilder, options: Options, requests: Sequence[Request] = ()
    ) -> "Engine":
        """Load the weights, with slots for `options.batch_size` requests of those options.

        Given all the `requests` that it will get, it makes the cache no larger than they need.
        """
        room = Room.for_requests(job, builder, options, requests)
        return cls(*load_programs(job, room), job.draft_tokens)

    @property
    def occupancy(self) -> Occupancy:
        waiting = sum(not continuation.is_done for continuation, _ in self._waiting.copy())
        return Occupancy(waiting, len(self._running), self._slots.free)

    def close(self) -> None:
        with self._stepped:
            self._stepped.wait_for(lambda: not self._is_stepping)
            self._is_closed = True
            self._program.__exit__(None, None, None)
            if self._drafter:
                self._drafter.close()

    def submit(self, request: Request) -> Continuation:
        """Queue a request, and return the continuation to which `step` will add its tokens."""
        rules, room = request.rules, self._slots.per_copy
        beams = rules.decoding.num_beams
        if beams > room:
            raise InputError(
                f"The model was loaded with room for {counted(room, 'beam')}, not {beams}. "
                f"Pass num_beams={beams} to podtune.load."
            )
        if not self._slots.could_hold(_need(request)):
            raise InputError(
                f"The model was loaded with no room for {beams} beams of {rules.longest:,} "
                f"tokens. Pass num_beams={beams} to podtune.load."
            )
        if self._program.config.encoder and request.scores_from == len(rules.initial.ids):
            raise InputError("An encoder-decoder gives its source no probabilities.")
        continuation = Continuation()
        self._waiting.append((continuation, request))
        return continuation

    def step(self) -> None:
        """Start the waiting requests that fit, and take one step of the running ones.

        Those that are decoding get a token each, and more if a guess proves right. The others read
        on in their prompts, as far as one chunk goes.

        A request whose logits are not finite ends alone, with an error. If the step itself raises,
        as on Ctrl-C, the cache is in doubt: all running requests end, and the engine stays usable.
        """
        try:
            self._release_ended()
            self._start_waiting()
            if self._running:
                self._extend()
            self._release_ended()
        except BaseException as cause:
            cut_short, self._running = self._running, {}
            self._slots = Slots(self._program)
            if self._drafter:
                self._drafter.forget()
            for continuation in cut_short:
                continuation.end(RunError(f"Generation was cut short by {cause!r}."))
            raise

    def cancel(self, continuation: Continuation) -> None:
        """End a request, unless it has already ended. Its slots are free after any running step."""
        continuation.end()
        with self._stepped:
            if not self._is_stepping:
                self._release_ended()

    def stream(
        self, requests: Sequence[Request], batch_size: int
    ) -> Generator[Tuple[Any, Iterator[Token]], None, None]:
        """Yield each request's prompt and tokens, with at most `batch_size` submitted at a time.

        The tokens are any of the prompt that were to be scored, and then the new ones. Reading
        them takes the steps, so read each to its end. Closing cancels the rest.
        """
        unsent = deque(requests)
        unread: Deque[Continuation] = deque()
        unfinished: List[Continuation] = []

        def submit_more() -> None:
            unfinished[:] = [each for each in unfinished if not each.is_done]
            while unsent and len(unfinished) < batch_size:
                unfinished.append(self.submit(unsent.popleft()))
                unread.append(unfinished[-1])

        def wait_for(continuation: Continuation) -> bool:
            """Return whether it has a token to read."""
            while not (continuation.is_done or continuation.tokens):
                if unsent:
                    submit_more()
                self._step_for(continuation)
            return bool(continuation.tokens)

        def read(continuation: Continuation) -> Iterator[Token]:
            if wait_for(continuation):
                yield from continuation.prompt_tokens
            while wait_for(continuation):
                yield continuation.tokens.popleft()
            if continuation.error:
                raise continuation.error

        try:
            for request in requests:
                submit_more()
                yield request.prompt, read(unread.popleft())
        finally:
            for continuation in unfinished:
                self.cancel(continuation)

    def _step_for(self, continuation: Continuation) -> None:
        """Take a step, or wait for the one that another thread is taking, which serves all."""
        with self._stepped:
            if self._is_closed:
                raise RunError("This model is closed. Call podtune.load again.")
            if continuation.is_done or continuation.tokens:
                return
            if self._is_stepping:
                self._stepped.wait()
                return
            self._is_stepping = True
        try:
            self.step()
        finally:
            with self._stepped:
                self._is_stepping = False
                self._stepped.notify_all()

    def _release_ended(self) -> None:
        for continuation in [each for each in self._running if each.is_done]:
            reserved = self._running.pop(continuation).reserved
            self._slots.release(reserved)
            if self._drafter:
                self._drafter.forget(reserved)

    def _start_waiting(self) -> None:
        """Start requests in the order of their arrival, as far as they fit.

        Later ones may overtake one that does not fit, but all who have done so must leave it room.
        So it starts as soon as those that came before it have ended.
        """
        blocked: Optional[Request] = None
        for entry in self._waiting.copy() if self._slots.free else ():
            continuation, request = entry
            if not continuation.is_done:
                reserved = []
                if blocked is None or self._leaves_room(request, blocked):
                    reserved = self._slots.take(*_need(request))
                if not reserved:
                    blocked = blocked or request
                    continue
                self._running[continuation] = Running(request, continuation, reserved)
                self._running[continuation].has_overtaken = blocked is not None
            self._waiting.remove(entry)
            if not self._slots.free:
                return

    def _leaves_room(self, request: Request, blocked: Request) -> bool:
        others = (each.request for each in self._running.values() if each.has_overtaken)
        return self._slots.could_hold(*map(_need, (request, blocked, *others)))

    def _extend(self) -> None:
        everyone = list(self._running.values())
        decoding = [each for each in everyone if each.tokens]
        self._slots.fork({slot: old for each in decoding for slot, old in each.parents.items()})
        additions = {slot: [token] for each in decoding for slot, token in each.tokens.items()}
        room = max(CHUNKS) - min(len(additions), SEQUENCES_IN_CHUNK)
        readers = self._read_prompts([each for each in everyone if not each.tokens], room)
        additions.update({each.slot: chunk for each, chunk in readers})
        guesses = {} if readers else self._guess(decoding)
        for slot, guess in guesses.items():
            additions[slot] += guess
        scoring = [each.slot for each, _ in readers if each.is_scoring]
        logits = self._slots.extend_fully(additions, [*guesses, *scoring])
        for each, _ in readers:
            each.have_read(logits[each.slot])
        for each in decoding:
            if guess := guesses.get(each.slot, []):
                wrong = len(guess) - each.check(guess, logits[each.slot])
                self._slots.truncate(each.slot, len(self._slots.tokens(each.slot)) - wrong)
            else:
                each.advance({slot: logits[slot][-1] for slot in each.tokens})

    def _read_prompts(self, readers: List[Running], room: int) -> List[Tuple[Running, List[int]]]:
        """Share out the room of a step, and return each request that gets some, with its tokens.

        The shortest go first, but some room is kept for the oldest, so that it cannot starve.
        """
        chunks: List[Tuple[Running, List[int]]] = []
        kept = room // 4
        for each in sorted(readers, key=lambda each: each.unread):
            kept *= each is not readers[0]
            if room <= kept:
                continue
            if each.position is None:
                if any(map(each.could_reuse_next_page, readers)):
                    continue
                each.start(self._slots, has_encoder=self._program.config.encoder is not None)
            chunks.append((each, each.next_chunk(room - kept)))
            room -= len(chunks[-1][1])
        return chunks

    def _guess(self, decoding: List[Running]) -> Dict[int, List[int]]:
        if not self._drafter:
            return {}
        rows = max(_CHEAP_ROWS, self._draft_tokens + 1) * self._program.copies
        most = min(self._draft_tokens, rows // sum(len(each.tokens) for each in decoding) - 1)
        wishes = {}
        for each in decoding:
            if count := each.worth_guessing(most):
                source = each.request.token_ids if self._program.config.encoder else ()
                tokens = [*self._slots.tokens(each.slot), each.tokens[each.slot]]
                wishes[each.slot] = Wish(source, tokens, count)
        return {slot: guess for slot, guess in self._drafter.guess(wishes).items() if guess}


def _need(request: Request) -> Tuple[int, int]:
    """Return how many sequences a request may come to have, and how long they may get."""
    return request.rules.decoding.num_beams, request.rules.longest
