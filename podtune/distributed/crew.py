"""`Crew`: worker processes that stay up, each with one object whose methods their caller calls.

The caller is none of the job's processes, so its own use of `torch.distributed` is left alone.
Calls and replies are pickled, and pass only through named pipes in a folder private to the user.
"""

import contextvars
import errno
import os
import pickle
import shutil
import tempfile
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from multiprocessing import connection
from pathlib import Path
from queue import SimpleQueue
from subprocess import Popen
from typing import IO, Any, List, Optional, Tuple

from podtune.distributed import launcher, worker
from podtune.errors import Interrupted, RunError
from podtune.place import Layout, find_place

_DISMISSAL = pickle.dumps(None)


class Crew:
    """Every worker gets every call, in the same order, and the first one's result comes back.

    A thread of its own does all the talking, so that Ctrl-C cannot leave a call half sent. An error
    in any worker ends them all, since the others may be anywhere in the call.
    """

    def __init__(self, factory: type, layout: Layout) -> None:
        """Start the workers. Each calls `factory` with no arguments, to make its object."""
        self._calls: SimpleQueue[Optional[Tuple[bytes, Future[Any]]]] = SimpleQueue()
        self._owner, self._is_closing = os.getpid(), False
        self._failure: Optional[BaseException] = None
        arguments = self._serve, factory, layout
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=arguments, daemon=True
        )
        self._thread.start()

    def call(self, method: str, *arguments: Any) -> Any:
        if os.getpid() != self._owner:
            raise RunError("A forked process cannot use this model. Call podtune.load there.")
        if self._failure or self._is_closing:
            cause = f" {self._failure}" if self._failure else ""
            raise RunError(f"This model's processes have ended.{cause} Call podtune.load again.")
        return self.post(method, *arguments).result()

    def post(self, method: str, *arguments: Any) -> "Future[Any]":
        """Queue a call, without waiting for it."""
        reply: Future[Any] = Future()
        self._calls.put((pickle.dumps((method, arguments)), reply))
        return reply

    def close(self) -> None:
        """End the workers, by force if they are in a call. A forked process leaves them be."""
        self._is_closing = True
        self._calls.put(None)
        # A garbage collection may run this in any thread.
        if os.getpid() == self._owner and threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self, factory: type, layout: Layout) -> None:
        reply: Optional[Future[Any]] = None
        try:
            with ExitStack() as stack:
                folder = Path(tempfile.mkdtemp(prefix="podtune-"))
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                count = launcher.count_instances(layout)
                replies = [stack.enter_context(_make_pipes(folder, rank)) for rank in range(count)]
                worker.write_job(folder, f"{__name__}.obey", (folder, factory), layout)
                workers = stack.enter_context(launcher.started(folder, count))
                calls: List[IO[bytes]] = []
                with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # One has gone.
                    for rank in range(count):
                        calls.append(self._connect(folder / f"calls-{rank}", workers))
                        stack.callback(_dismiss, calls[-1])
                    for message, reply in iter(self._calls.get, None):
                        reply.set_result(self._exchange(message, calls, replies))
                        reply = None
                for pipe in calls:
                    _dismiss(pipe)
                _wait_for_exits(workers)
                launcher.outcome(folder, workers, [each.poll() for each in workers])
            raise RunError("The model's processes have ended.")
        except Interrupted as stop:
            self._failure = RunError(f"Signal {stop.signal_number} ended the model's processes.")
        except Exception as error:
            self._failure = error
        if reply:
            reply.set_exception(self._failure)
        while not (self._is_closing and self._calls.empty()):
            if call := self._calls.get():
                call[1].set_exception(self._failure)

    def _connect(self, path: Path, workers: List[Popen]) -> IO[bytes]:
        """Open a worker's pipe of calls, which is possible once it has opened the other end."""
        while all(each.poll() is None for each in workers):
            try:
                return _open_at_once(path, os.O_WRONLY, "wb")
            except OSError as error:
                if error.errno != errno.ENXIO:
                    raise
            self._require_open()
            time.sleep(launcher.POLL)
        raise EOFError

    def _exchange(self, message: bytes, calls: List[IO[bytes]], replies: List[IO[bytes]]) -> Any:
        for pipe in calls:
            pipe.write(message)
            pipe.flush()
        results: Any = {}
        while awaited := [pipe for pipe in replies if pipe not in results]:
            self._require_open()
            ready: List[Any] = connection.wait([pipe.fileno() for pipe in awaited], launcher.POLL)
            results.update({pipe: pickle.load(pipe) for pipe in awaited if pipe.fileno() in ready})
        return results[replies[0]]

    def _require_open(self) -> None:
        if self._is_closing:
            raise RunError("The model was closed.")


def _make_pipes(folder: Path, rank: int) -> IO[bytes]:
    """Make a worker's two pipes, and return the one on which it will reply."""
    os.mkfifo(folder / f"calls-{rank}")
    os.mkfifo(folder / f"replies-{rank}")
    return _open_at_once(folder / f"replies-{rank}", os.O_RDONLY, "rb")


def _open_at_once(path: Path, flags: int, mode: str) -> IO[bytes]:
    """Open a pipe without waiting for a worker, which may never come."""
    descriptor = os.open(path, flags | os.O_NONBLOCK)
    os.set_blocking(descriptor, True)
    return open(descriptor, mode)


def _dismiss(pipe: IO[bytes]) -> None:
    """Say so before closing, since a child that the caller has forked keeps the pipe open."""
    if not pipe.closed:
        with suppress(OSError), pipe:
            pipe.write(_DISMISSAL)


def _wait_for_exits(workers: List[Popen]) -> None:
    deadline = time.monotonic() + launcher.TIME_TO_FOLLOW
    while time.monotonic() < deadline and any(each.poll() is None for each in workers):
        time.sleep(launcher.POLL)


def obey(task: Tuple[Path, type]) -> None:
    """In a worker: answer calls until the caller says to stop, or has gone."""
    (folder, factory), rank = task, find_place().rank
    target = factory()
    # In this order, so that the caller reads no reply before there is a writer.
    paths = folder / f"replies-{rank}", folder / f"calls-{rank}"
    with open(paths[0], "wb") as replies, open(paths[1], "rb") as calls:
        while call := _next_call(calls, folder):
            result = getattr(target, call[0])(*call[1])
            with suppress(BrokenPipeError):
                pickle.dump(None if rank else result, replies, pickle.HIGHEST_PROTOCOL)
                replies.flush()


def _next_call(calls: IO[bytes], folder: Path) -> Any:
    try:
        return pickle.load(calls)
    except (EOFError, pickle.UnpicklingError):  # The caller was killed.
        shutil.rmtree(folder, ignore_errors=True)
        return None
