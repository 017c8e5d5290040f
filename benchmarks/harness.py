"""Times contenders in turn. Each has a process to itself, so that its memory is its own."""

import multiprocessing
import os
import resource
import statistics
import sys
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Collection, Dict, List, Mapping, NamedTuple

#: Loads a model, and returns a function that does the work once and returns its result.
Contender = Callable[[], Callable[[], Any]]

_WORK, _MEMORY = range(2)
_PAUSE_SECONDS = 0.2  # Idle threads spin for a while, at the next contender's cost.


class Measurement(NamedTuple):
    seconds: List[float]
    peak_gib: float
    first_result: Any
    last_result: Any

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(
    contenders: Mapping[str, Contender], rounds: int, may_fail: Collection[str] = ()
) -> Dict[str, Measurement]:
    """After one round of warm-up, time whole calls from outside, alternating.

    Those that `may_fail` are left out if they die in the warm-up.
    """
    os.environ.pop("GOMP_SPINCOUNT", None)  # Importing podtune sets it, but peers keep their own.
    context = multiprocessing.get_context("spawn")
    pipes, first, last = {}, {}, {}
    with ExitStack() as stack:
        for name, contender in contenders.items():
            pipe, far_end = context.Pipe()
            process = context.Process(target=_serve, args=(contender, far_end), daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.terminate)
            far_end.close()
            try:
                first[name], pipes[name] = _ask(pipe, _WORK), pipe
            except (EOFError, ConnectionError):
                if name not in may_fail:
                    raise RuntimeError(f"{name} failed, or ran out of memory.") from None
        seconds: Dict[str, List[float]] = {name: [] for name in pipes}
        for _ in range(rounds):
            for name, pipe in pipes.items():
                time.sleep(_PAUSE_SECONDS)
                start = time.perf_counter()
                last[name] = _ask(pipe, _WORK)
                seconds[name].append(time.perf_counter() - start)
        return {
            name: Measurement(seconds[name], _ask(pipe, _MEMORY), first[name], last[name])
            for name, pipe in pipes.items()
        }


def memory_gib(pid: int, field: str) -> float:
    """A line of Linux's account of a process, such as VmHWM, its peak resident size."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 2**20


def _ask(pipe: Connection, request: int) -> Any:
    pipe.send(request)
    return pipe.recv()


def _serve(contender: Contender, pipe: Connection) -> None:
    work = contender()
    while True:
        pipe.send(work() if pipe.recv() == _WORK else _peak_gib())


def _peak_gib() -> float:
    """On the GPU if PyTorch used one. Otherwise resident, here or in a command that ran."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    commands = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    return max(commands, memory_gib(os.getpid(), "VmHWM"))
