"""Times contenders in turn. Each has a process to itself, so that its memory is its own."""

import multiprocessing
import statistics
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, NamedTuple

#: Loads a model, and returns a function that does the work once and returns its result.
Contender = Callable[[], Callable[[], Any]]


class Measurement(NamedTuple):
    seconds: List[float]
    peak_gib: float
    first_result: Any

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def race(contenders: Mapping[str, Contender], rounds: int) -> Dict[str, Measurement]:
    """After one round of warm-up, time whole calls from outside, alternating."""
    context = multiprocessing.get_context("spawn")
    pipes, processes, first_results = {}, {}, {}
    for name, contender in contenders.items():
        pipes[name], far_end = context.Pipe()
        processes[name] = context.Process(target=_serve, args=(contender, far_end), daemon=True)
        processes[name].start()
        far_end.close()
        first_results[name] = _ask(pipes[name])
    seconds: Dict[str, List[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, pipe in pipes.items():
            start = time.perf_counter()
            _ask(pipe)
            seconds[name].append(time.perf_counter() - start)
    measurements = {}
    for name, process in processes.items():
        peak = memory_gib(process.pid or 0, "VmHWM")
        measurements[name] = Measurement(seconds[name], peak, first_results[name])
        process.terminate()
        process.join()
    return measurements


def memory_gib(pid: int, field: str) -> float:
    """A line of Linux's account of a process, such as VmHWM, its peak resident size."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:")) / 2**20


def _ask(pipe: Connection) -> Any:
    pipe.send(None)
    return pipe.recv()


def _serve(contender: Contender, pipe: Connection) -> None:
    work = contender()
    while True:
        pipe.recv()
        pipe.send(work())
