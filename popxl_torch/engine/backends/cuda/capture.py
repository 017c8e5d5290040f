"""Run decoding's loop over blocks without Python, as CUDA graphs.

A loop's first run only shows that its entries have stopped moving. The second is recorded, and the
third compares the recording with the loop, on other operands than it was made with. Later runs
replay it.

A collective between processes ends one graph and begins the next, and is never recorded. Each run
then makes the same collectives in whichever way it is done, so no process need agree with another
on when to record or whether to give up.
"""

import functools
import threading
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, List, NamedTuple, Optional, Sequence, Tuple

import torch
from torch import Tensor

from ...ir.graph import Op
from ...ops.control import TRANSFER
from .. import usage
from ..protocol import Watched
from .trial import KernelWarning

_Loop = Callable[..., Sequence[Tensor]]
_Function = Callable[..., Any]


def _clear_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


class Recorder:
    """What the captured loops of one GPU share. Once one has failed, none is replayed."""

    def __init__(
        self,
        device: torch.device,
        cuda: Any = torch.cuda,
        clear_workspaces: Callable[[], None] = _clear_workspaces,
    ) -> None:
        self.device, self.cuda, self.has_failed = device, cuda, False
        #: A process records one graph at a time.
        self.turn = threading.Lock()
        self._stream, self._clear_workspaces = cuda.Stream(device), clear_workspaces

    @staticmethod
    @functools.lru_cache(maxsize=None)
    def on(device: torch.device) -> "Recorder":
        return Recorder(device)

    def capture(self, count_moves: Callable[[], int]) -> "Graphs":
        return Graphs(self, count_moves)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Work on a stream that can be recorded, unlike the default, and in order with that."""
        usual = self.cuda.current_stream(self.device)
        self._stream.wait_stream(usual)
        try:
            with self.cuda.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)

    @contextmanager
    def own_workspace(self) -> Iterator[None]:
        """Make cuBLAS take its workspace from a recording's pool, and use it for nothing else.

        The stream's usual one may be freed under a graph, by another's reset or by Inductor.
        """
        self._clear_workspaces()
        self.cuda.empty_cache()  # A pool cannot use cached memory, nor free it while recording.
        try:
            yield
        finally:
            self._clear_workspaces()

    @contextmanager
    def trying(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Drivers raise errors of every kind.
            self.has_failed, reason = True, str(error).strip().partition("\n")[0]
            message = (
                f"A CUDA graph failed its trial on {self.device} ({type(error).__name__}: "
                f"{reason}), so decoding does without graphs. That is slower, and as correct."
            )
            warnings.warn(message, KernelWarning, stacklevel=1)


class Graphs:
    """A GPU's `Capture`. The loop may overwrite nothing but places in a paged cache."""

    def __init__(self, recorder: Recorder, count_moves: Callable[[], int]) -> None:
        self._recorder, self._count_moves = recorder, count_moves
        self._observer: Optional[Callable[[Op, _Function, Sequence[Any]], Any]] = None
        self._recording: Optional[_Recording] = None
        self._conditions: Any = None  # of the last run
        self._is_trusted = False

    def watch(self, step: Watched, function: _Function) -> _Function:
        def call(*operands: Any) -> Any:
            if self._observer:
                return self._observer(step.op, function, operands)
            return function(*operands)

        return call

    def __call__(self, loop: _Loop, *operands: Tensor) -> Any:
        recorder = self._recorder
        if recorder.has_failed or self._conditions != self._conditions_of(operands):
            self.discard()
            results = loop(*operands)
            self._conditions = self._conditions_of(operands)
            return results
        with recorder.turn:
            if self._recording is None:
                return self._record(loop, operands)
            if not self._is_trusted:
                return self._try_out(self._recording, loop, operands)
            usage.note("cuda_graph", "repeat")
            return [result.clone() for result in self._recording.replay(operands)]

    def discard(self) -> None:
        self._recording, self._conditions, self._is_trusted = None, None, False

    def _conditions_of(self, operands: Sequence[Tensor]) -> Any:
        """Return what a graph takes for granted: the entries' addresses, and the host's values."""
        on_host = (t for t in operands if t.device != self._recorder.device)
        return self._count_moves(), [t.tolist() for t in on_host]

    def _observed(self, loop: _Loop, operands: Sequence[Tensor], observer: Any) -> Any:
        self._observer = observer
        try:
            return loop(*operands)
        finally:
            self._observer = None

    def _record(self, loop: _Loop, operands: Sequence[Tensor]) -> Any:
        """Run first on the recording's own stream, which sets up all that kernels set up once."""
        run = _Run()
        with self._recorder.aside():
            results = self._observed(loop, operands, run.note)
            with self._recorder.trying():
                recording = _Recording(self._recorder.cuda, operands, run)
                with self._recorder.own_workspace(), recording.making():
                    recording.results = self._observed(loop, recording.operands, recording.note)
                self._recording = recording
        return results

    def _try_out(self, recording: "_Recording", loop: _Loop, operands: Sequence[Tensor]) -> Any:
        """Run the loop, blank what it wrote so that the graph must write it too, and compare."""
        run = _Run()
        results = self._observed(loop, operands, run.note)
        try:
            with self._recorder.trying():
                for write in run.writes:
                    write.blank()
                _compare(recording.replay(operands, run.exchanges), results)
                self._is_trusted = True
        finally:
            for write in run.writes:
                write.function(*write.operands)
        return results


class _Exchange(NamedTuple):
    function: _Function
    sent: List[Tensor]
    received: Tensor


class _Write(NamedTuple):
    function: _Function
    operands: Sequence[Tensor]
    targets: int  # How many of them it overwrites.

    def blank(self) -> None:
        """Write zeros to the same places, which the integers among the operands name."""
        given = self.operands[self.targets :]
        zeros = (torch.zeros_like(t) if t.is_floating_point() else t for t in given)
        self.function(*self.operands[: self.targets], *zeros)


@dataclass
class _Run:
    """What an ordinary run of the loop did, in order."""

    transfers: List[Tensor] = field(default_factory=list)
    exchanges: List[_Exchange] = field(default_factory=list)
    writes: List[_Write] = field(default_factory=list)

    def note(self, op: Op, function: _Function, operands: Sequence[Any]) -> Any:
        result = function(*operands)
        if op is TRANSFER:
            self.transfers.append(result)
        elif op.collective:
            self.exchanges.append(_Exchange(function, operands[0], result))
        elif op.mutates:
            self.writes.append(_Write(function, operands, op.mutates))
        return result


class _Recording:
    """Graphs, the collectives between them, and the tensors at whose addresses they work."""

    def __init__(self, cuda: Any, operands: Sequence[Tensor], run: _Run) -> None:
        self.operands = [t.clone() for t in operands]
        self.results: Sequence[Tensor] = ()
        self._cuda, self._pool = cuda, cuda.graph_pool_handle()
        # A graph cannot copy from the host. These are the same in every run, so it need not.
        self._transfers, self._transferred = run.transfers, iter(run.transfers)
        self._inboxes = [torch.empty_like(exchange.received) for exchange in run.exchanges]
        self._pieces: List[Tuple[Any, Optional[_Exchange]]] = []
        self._open: Any = None

    @contextmanager
    def making(self) -> Iterator[None]:
        self._begin()
        try:
            yield
        finally:
            if self._open:
                self._end(None)

    def note(self, op: Op, function: _Function, operands: Sequence[Any]) -> Any:
        if op is TRANSFER:
            return next(self._transferred)
        if not op.collective:
            return function(*operands)
        inbox = self._inboxes[len(self._pieces)]
        self._end(_Exchange(function, operands[0], inbox))
        self._begin()
        return inbox

    def replay(
        self, operands: Sequence[Tensor], done: Optional[Sequence[_Exchange]] = None
    ) -> Sequence[Tensor]:
        """Replay. If the collectives are `done`, check what would be sent, and send nothing."""
        for own, operand in zip(self.operands, operands):
            own.copy_(operand)
        for number, (graph, exchange) in enumerate(self._pieces):
            graph.replay()
            if exchange and done:
                _compare(exchange.sent, done[number].sent)
                exchange.received.copy_(done[number].received)
            elif exchange:
                exchange.received.copy_(exchange.function(exchange.sent))
        return self.results

    def _begin(self) -> None:
        graph = self._cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may go on using CUDA.
        graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self._open = graph

    def _end(self, exchange: Optional[_Exchange]) -> None:
        graph, self._open = self._open, None
        graph.capture_end()
        self._pieces.append((graph, exchange))


def _compare(found: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """Both come from the same kernels, so they may differ only in the order of some sums."""
    for own, plain in zip(found, expected):
        rounding = max(2 * torch.finfo(own.dtype).eps, 1e-5) if own.is_floating_point() else 0.0
        own, plain = (t.float().nan_to_num(0.0, 0.0, 0.0) for t in (own, plain))
        error, size = float((own - plain).norm()), float(plain.norm())
        if error > rounding * size:
            raise ValueError(f"it is {error:.2g} from the loop's own result, of size {size:.2g}")
