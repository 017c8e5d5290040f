"""`Scheduler`: steps the engine in one thread, for calls that come from the event loop."""

import asyncio
import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic, sleep
from typing import Any, Dict, List, NamedTuple, Optional, Set, Tuple

from podtune.console import counted, report_error
from podtune.distributed.cluster import Cluster
from podtune.errors import InputError, RunError
from podtune.generation.engine import Engine
from podtune.generation.request import Request, RequestBuilder
from podtune.generation.text import Continuation, Token
from podtune.serving.metrics import Metrics
from podtune.serving.orders import Order

_BUILDING_THREADS = 2
#: Seconds for which an idle first process keeps the others waiting, and the same during a build.
_HEARTBEAT, _POLL = 0.5, 0.002
#: A step that reads prompts is long, and requests come in bursts, or right after an answer. Then a
#: step waits for them: for this share of the last such step's time, up to these seconds.
_PAUSE_SHARE, _LONGEST_PAUSE = 0.1, 0.02


class QueueFullError(RunError):
    pass


class ClosingError(RunError):
    pass


class Update(NamedTuple):
    tokens: List[Tuple[int, Token]]  # The new ones, each with the index of its sequence.
    is_last: bool
    error: Optional[BaseException]


@dataclass(eq=False)
class Call:
    """An order under way. The event loop may read its fields once it has had an update."""

    number: int
    order: Order
    requests: "Future[List[Request]]"
    #: Only the first process has anyone to tell.
    updates: "Optional[asyncio.Queue[Update]]" = None
    streams: bool = False  # Otherwise there is one update, at the end.
    continuations: List[Continuation] = field(default_factory=list)
    unsent: List[Tuple[int, Token]] = field(default_factory=list)
    started: Set[int] = field(default_factory=set)  # The sequences that have had a token.
    arrival: float = field(default_factory=monotonic)


class Scheduler:
    """Every process calls `run`. On the first, the event loop calls `accept` and `cancel`.

    Before each step the processes share what has come and gone. Each builds an order's requests
    in other threads, and they submit them at the first step for which all have them ready.
    """

    def __init__(
        self, engine: Engine, builder: RequestBuilder, cluster: Cluster, max_queue: int
    ) -> None:
        """`builder` must not use the cluster, whose calls belong to the thread that steps."""
        self._engine, self._builder, self._cluster = engine, builder, cluster
        # By whether the order has a grammar, which may take seconds, and must delay no other.
        self._threads = {kind: ThreadPoolExecutor(_BUILDING_THREADS) for kind in (False, True)}
        self._building: Dict[int, Call] = {}
        self._submitted: Dict[int, Call] = {}
        self._outbox: List[Tuple[Call, Update]] = []
        self.metrics = Metrics(engine.occupancy)
        self.is_closing, self._reading_seconds = False, 0.0

        self._lock, self._has_news = threading.Lock(), threading.Event()
        self._arrived: List[Call] = []
        self._cancelled: List[int] = []
        self._numbers = itertools.count()
        self._capacity = engine.occupancy.free_slots + max_queue
        self._accepted = 0  # The sequences of the calls that have not ended.

    def accept(self, order: Order, streams: bool) -> Call:
        if order.size > self._capacity:
            raise InputError(
                f"The request has {order.size} sequences, but the server holds only "
                f"{self._capacity}. Lower n, or send fewer prompts."
            )
        with self._lock:
            if self.is_closing:
                raise ClosingError("The server is shutting down.")
            if self._accepted + order.size > self._capacity:
                raise QueueFullError(
                    f"The queue is full: the server has {counted(self._accepted, 'sequence')} "
                    "in hand. Try again shortly."
                )
            self._accepted += order.size
            self._loop = asyncio.get_running_loop()
            call = self._begin(next(self._numbers), order)
            call.updates, call.streams = asyncio.Queue(), streams
            self._arrived.append(call)
        self._has_news.set()
        return call

    def cancel(self, call: Call) -> None:
        """End a call before the next step, unless it has ended already."""
        with self._lock:
            self._cancelled.append(call.number)
        self._has_news.set()

    def close(self) -> None:
        """Accept no more calls. It takes no lock, so a signal's handler may call it."""
        self.is_closing = True

    def run(self) -> None:
        """Serve until some process has called `close`, and all the accepted calls have ended."""
        try:
            has_answered = False
            while self._share_news():
                if self._is_reading or (has_answered and self._submitted):
                    self._gather()
                count = len(self._submitted)
                if count:
                    self._step()
                has_answered = len(self._submitted) < count
                self._publish()
        finally:
            with self._lock:
                self.close()
            self._building.update({call.number: call for call in self._arrived})
            self._end_all(ClosingError("The server has stopped."))
            self._publish()
            for threads in self._threads.values():
                threads.shutdown(wait=False)

    def _gather(self) -> None:
        """Wait a moment for requests to fill the free slots, and submit those that have come."""
        room = self._engine.occupancy.free_slots - self._engine.occupancy.waiting
        if room <= 0:
            return
        deadline = monotonic() + min(self._reading_seconds * _PAUSE_SHARE, _LONGEST_PAUSE)
        while monotonic() < deadline:
            calls = [*self._building.values(), *self._arrived]
            if sum(call.order.size for call in calls if call.requests.done()) >= room:
                break
            sleep(_POLL / 2)
        self._share_news()

    def _begin(self, number: int, order: Order) -> Call:
        return Call(
            number, order, self._threads[order.has_grammar].submit(order.build, self._builder)
        )

    def _share_news(self) -> bool:
        """Submit and cancel the same calls on every process, and return whether to go on."""
        if self._cluster.is_first and not self._submitted:
            self._has_news.wait(_POLL if self._building else _HEARTBEAT)
        self._has_news.clear()
        with self._lock:
            arrived, self._arrived = self._arrived, []
            cancelled, self._cancelled = self._cancelled, []
            is_closing = self.is_closing
        self._building.update({call.number: call for call in arrived})
        built = [call for call in self._building.values() if call.requests.done()]
        everyone: List[Dict[str, Any]] = self._cluster.gather(
            {
                "arrived": [(call.number, call.order) for call in arrived],
                "cancelled": cancelled,
                "ready": [call.number for call in built if not call.requests.exception()],
                "failed": [call.number for call in built if call.requests.exception()],
                "is_closing": is_closing,
            }
        )
        first = everyone[0]
        for number, order in () if self._cluster.is_first else first["arrived"]:
            self._building[number] = self._begin(number, Order(*order))
        for number in first["failed"]:
            call = self._building[number]
            self._end(call, call.requests.exception() if call in built else None)
        for number in first["ready"]:
            if all(number in news["ready"] for news in everyone):
                self._submit(self._building[number])
            elif any(number in news["failed"] for news in everyone):
                self._end(self._building[number], RunError("Another process failed to read it."))
        for number in first["cancelled"]:
            if gone := self._building.get(number) or self._submitted.get(number):
                self._end(gone, InputError("The client has left."))
        if any(news["is_closing"] for news in everyone):
            self.close()
        return bool(self._building or self._submitted or not first["is_closing"])

    def _submit(self, call: Call) -> None:
        self._submitted[call.number] = self._building.pop(call.number)
        try:
            for request in call.requests.result():
                call.continuations.append(self._engine.submit(request))
        except InputError as error:
            self._end(call, error)

    @property
    def _is_reading(self) -> bool:
        return any(len(call.started) < len(call.continuations) for call in self._submitted.values())

    def _step(self) -> None:
        began = monotonic()
        try:
            self._engine.step()
            if self._is_reading:
                self._reading_seconds = monotonic() - began
        except Exception as error:
            if self._cluster.count > 1:  # The others may be anywhere in the step.
                raise
            report_error(f"A step failed, and so did the requests in hand: {error!r}")
            self._end_all(RunError(f"The model failed with {type(error).__name__}."))
        for call in list(self._submitted.values()):
            self._collect(call)

    def _collect(self, call: Call) -> None:
        for index, continuation in enumerate(call.continuations):
            if not continuation.tokens:
                continue
            if index not in call.started:
                call.started.add(index)
                length = len(call.requests.result()[index].token_ids)
                self.metrics.count_start(length, continuation.reused, monotonic() - call.arrival)
            self.metrics.generated_tokens.inc(len(continuation.tokens))
            call.unsent += [(index, token) for token in continuation.tokens]
            continuation.tokens.clear()
        error = next((each.error for each in call.continuations if each.error), None)
        if error or all(each.is_done for each in call.continuations):
            self._end(call, error)
        elif call.streams and call.unsent:
            self._outbox.append((call, Update(call.unsent, False, None)))
            call.unsent = []

    def _end(self, call: Call, error: Optional[BaseException]) -> None:
        call.requests.cancel()
        for continuation in call.continuations:
            self._engine.cancel(continuation)
        self._building.pop(call.number, None)
        self._submitted.pop(call.number, None)
        if call.updates:
            self._outbox.append((call, Update(call.unsent, True, error)))
            with self._lock:
                self._accepted -= call.order.size

    def _end_all(self, error: BaseException) -> None:
        for call in [*self._building.values(), *self._submitted.values()]:
            self._end(call, error)

    def _publish(self) -> None:
        """Wake the event loop once for the whole step, since it competes for the interpreter."""
        self.metrics.show(self._engine.occupancy)
        outbox, self._outbox = self._outbox, []
        if outbox:
            with suppress(RuntimeError):  # The loop closes once the last client has left.
                self._loop.call_soon_threadsafe(_deliver, outbox)


def _deliver(outbox: List[Tuple[Call, Update]]) -> None:
    for call, update in outbox:
        assert call.updates
        call.updates.put_nowait(update)
