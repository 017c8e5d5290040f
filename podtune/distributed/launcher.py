"""`--instances`: one command in several local processes, started by torchrun's process layer.

torchrun's own command line sits on the same layer. It is not used here, because it listens on every
interface, prints a report for any failure, and kills a save 30 seconds after a signal.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import Popen
from typing import Any, Callable, ContextManager, Dict, Iterator, List, Optional, Sequence

from podtune.console import stderr
from podtune.distributed import worker
from podtune.distributed.cluster import count_gpus, default_instances, require_fit
from podtune.distributed.lifelines import LostProcessError
from podtune.distributed.signals import handling
from podtune.errors import Interrupted, RunError
from podtune.place import Layout, find_place
from podtune.threads import share_of_cores

TIME_TO_FOLLOW = 15.0  # Seconds between one worker's failure and the end of the others.
POLL = 0.05

_Pause = Callable[[float], None]


def needs_launch(layout: Layout) -> bool:
    """Whether the job has several processes, of which this is not already one."""
    return find_place().launcher is None and count_instances(layout) > 1


def count_instances(layout: Layout) -> int:
    if layout.instances is not None:
        require_fit(layout, layout.instances, layout.instances)
        return layout.instances
    return default_instances(layout, count_gpus(layout.device) if layout.replicas > 1 else 0)


def launch(function: str, settings: Any, layout: Layout, pause: _Pause = time.sleep) -> Any:
    """Call the function of that dotted name in each worker, with the dataclass `settings`.

    Returns the first worker's result, through JSON, or raises the error that ended the job.
    Meanwhile it calls `pause` again and again, with the seconds for which that may wait.
    """
    signals: List[int] = []
    with tempfile.TemporaryDirectory(prefix="podtune-") as name, _collecting(signals):
        folder = Path(name)
        worker.write_job(folder, function, settings, layout)
        with started(folder, count_instances(layout)) as workers:
            _wait(workers, folder, signals, pause)
            statuses = [each.poll() for each in workers]
        return outcome(folder, workers, statuses, signals)


def outcome(
    folder: Path, workers: List[Popen], statuses: List[Optional[int]], signals: Sequence[int] = ()
) -> Any:
    """Return the first worker's result, or raise what ended the job. None is a running status."""
    reports = [worker.read_report(folder, rank) for rank in range(len(workers))]
    if not all(reports):
        stderr.show_cursor()  # A progress bar may have hidden it.

    errors = [report.error for report in reports if report and report.error]
    for error in errors:
        if not isinstance(error, (Interrupted, LostProcessError)):
            raise error
    for rank, status in enumerate(statuses):
        if status is not None and not reports[rank] and -status not in signals:
            raise RunError(f"Process {rank} (pid {workers[rank].pid}) {_describe_end(status)}")
    if signals:
        raise Interrupted(signals[0])
    if errors:
        raise min(errors, key=lambda error: isinstance(error, LostProcessError))
    return reports[0] and reports[0].result


def _wait(workers: List[Popen], folder: Path, signals: List[int], pause: _Pause) -> None:
    """Wait until all have ended, or for a second signal. The first is passed on to them."""
    forwarded = False
    failed_at: Optional[float] = None
    while len(signals) < 2:
        ended = [rank for rank, each in enumerate(workers) if each.poll() is not None]
        if len(ended) == len(workers):
            return
        if signals and not forwarded:
            forwarded = True
            for each in workers:
                each.send_signal(signals[0])
        if failed_at is None:
            if any(_has_failed(worker.read_report(folder, rank)) for rank in ended):
                failed_at = time.monotonic()
        elif time.monotonic() > failed_at + TIME_TO_FOLLOW:
            return
        pause(POLL)


def _has_failed(report: Optional[worker.Report]) -> bool:
    return report is None or isinstance(report.error, Exception)


def _describe_end(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}, so the job has ended."
    name = str(-status)
    with suppress(ValueError):
        name = signal.Signals(-status).name
    hint = " The system does that when memory runs out." if -status == signal.SIGKILL else ""
    return f"was killed by {name}, so the job has ended.{hint}"


def _collecting(signals: List[int]) -> ContextManager[None]:
    def collect(number: int, frame: object) -> None:
        # A terminal that closes can send SIGHUP twice, and neither is a wish to end the save.
        if not (signals and number == signal.SIGHUP):
            signals.append(number)

    return handling(collect, *worker.SIGNALS)


@contextmanager
def started(folder: Path, count: int) -> Iterator[List[Popen]]:
    """Start the workers, each in its own session, so that Ctrl-C reaches only the launcher."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

    # Unlike `-m`, this finds the modules that this process found, and none in the working folder.
    program = f"import sys; sys.path[:] = {[str(entry) for entry in sys.path]!a}; "
    program += "from podtune.distributed.worker import main; main(sys.argv[1])"
    arguments = dict.fromkeys(range(count), ("-c", program, str(folder)))
    environments = {rank: _environment(folder, rank, count) for rank in range(count)}

    def start() -> Any:
        signal.pthread_sigmask(signal.SIG_BLOCK, worker.SIGNALS)  # The workers inherit this.
        logs = DefaultLogsSpecs(str(folder))
        return start_processes("podtune", sys.executable, arguments, environments, logs)

    # In the main thread, torch would take over the signals.
    with _silencing_torchrun(), ThreadPoolExecutor(1) as thread:
        context = thread.submit(start).result()
    try:
        yield [handler.proc for handler in context.subprocess_handlers.values()]
    finally:
        with _silencing_torchrun():
            context.close(signal.SIGKILL)


@contextmanager
def _silencing_torchrun() -> Iterator[None]:
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)


def _environment(folder: Path, rank: int, count: int) -> Dict[str, str]:
    import torch

    from podtune.distributed.rendezvous import FILE_VARIABLE

    loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
    threads = share_of_cores(torch.get_num_threads(), count)
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        FILE_VARIABLE: str(folder / "rendezvous"),
    }
