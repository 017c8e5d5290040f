"""One process of `--instances`. It reads its job from a folder, and reports there how it ended."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Dict, NamedTuple, NoReturn, Optional

from podtune.console import plain_sdk_warnings
from podtune.distributed import cluster
from podtune.distributed.lifelines import LostProcessError
from podtune.errors import InputError, Interrupted, RunError
from podtune.place import Layout, find_place

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ERRORS = (InputError, LostProcessError, RunError, BrokenPipeError, OSError, MemoryError)


class Report(NamedTuple):
    result: Any
    error: Optional[BaseException]


def import_name(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return getattr(import_module(module), name)


def write_job(folder: Path, function: str, settings: Any, layout: Layout) -> None:
    kind = f"{type(settings).__module__}.{type(settings).__name__}"
    job = [os.getpid(), function, kind, asdict(settings), layout]
    (folder / "job.json").write_text(json.dumps(job))


def read_report(folder: Path, rank: int) -> Optional[Report]:
    """Return how a worker ended, or None if it died without saying."""
    try:
        kind, value = json.loads((folder / f"report-{rank}.json").read_text())
    except (OSError, ValueError):
        return None
    errors: Dict[str, Callable[[Any], BaseException]] = {
        error.__name__: error for error in (*_ERRORS, Interrupted)
    }
    return Report(None, errors[kind](value)) if kind else Report(value, None)


def main(folder_name: str) -> None:
    folder = Path(folder_name)
    launcher, function, kind, values, layout = json.loads((folder / "job.json").read_text())
    settings = import_name(kind)(**values)

    def report(kind: Optional[type], value: Any) -> None:
        text = json.dumps([kind and kind.__name__, value])
        with suppress(FileNotFoundError):  # The folder goes with the launcher.
            (folder / f"report-{find_place().rank}.json").write_text(text)

    def give_up(error: LostProcessError) -> NoReturn:
        report(LostProcessError, str(error))
        os._exit(1)

    _handle_signals(signal.SIG_DFL)  # Python's handlers could not end the wait for the others.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    threading.Thread(target=_deliver_one_signal, daemon=True).start()
    threading.Thread(target=_die_with, args=(launcher, folder), daemon=True).start()
    try:
        with cluster.translating_torch_errors(), plain_sdk_warnings():
            cluster.join(Layout(*layout), give_up)
            _handle_signals(interrupt)
            result = import_name(function)(settings)
            _handle_signals(signal.SIG_IGN)
            sys.stdout.flush()
        report(None, result)
    except KeyboardInterrupt as error:
        report(Interrupted, getattr(error, "signal_number", signal.SIGINT))
    except _ERRORS as error:
        _handle_signals(signal.SIG_IGN)
        report(next(kind for kind in _ERRORS if isinstance(error, kind)), str(error))
        if isinstance(error, BrokenPipeError):  # Python would complain as it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _handle_signals(handler: Any) -> None:
    for number in SIGNALS:
        signal.signal(number, handler)


def interrupt(number: int, frame: object) -> NoReturn:
    """A signal handler that lets SIGTERM unwind a command, just as SIGINT does."""
    raise Interrupted(number)


def _deliver_one_signal() -> None:
    """Let only the first signal through: all threads block them from the start.

    A batch scheduler signals the workers as well as the launcher, which must not count twice.
    """
    signal.pthread_kill(threading.get_ident(), signal.sigwait(SIGNALS))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR1)  # Ends a blocking read.


def _die_with(launcher: int, folder: Path) -> None:
    while os.getppid() == launcher:
        time.sleep(0.05)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
