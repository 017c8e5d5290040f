"""One process of `--instances`. It reads its job from a folder, and reports there how it ended."""

import json
import os
import pickle
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Dict, NamedTuple, NoReturn, Optional

from podtune.console import flush_or_discard, plain_sdk_warnings, wording
from podtune.distributed import cluster
from podtune.distributed.lifelines import LostProcessError
from podtune.distributed.signals import STOPPING, heeded, interrupt
from podtune.errors import InputError, Interrupted, RunError
from podtune.garbage import collect_less
from podtune.place import Layout, find_place

SIGNALS = heeded(*STOPPING)
_ERRORS = (InputError, LostProcessError, RunError, BrokenPipeError, OSError, MemoryError)


class Report(NamedTuple):
    result: Any
    error: Optional[BaseException]


def import_name(dotted: str) -> Any:
    module, _, name = dotted.rpartition(".")
    return getattr(import_module(module), name)


def write_job(folder: Path, function: str, settings: Any, layout: Layout) -> None:
    """`folder` must be private to this user, since the workers unpickle the job."""
    job = (os.getpid(), function, settings, layout, wording.get())
    (folder / "job").write_bytes(pickle.dumps(job))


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
    launcher, function, settings, layout, reword = pickle.loads((folder / "job").read_bytes())
    wording.set(reword)

    def report(kind: Optional[type], value: Any) -> None:
        text = json.dumps([kind and kind.__name__, value])
        with suppress(FileNotFoundError):  # The folder goes with the launcher.
            (folder / f"report-{find_place().rank}.json").write_text(text)

    def give_up(error: LostProcessError) -> NoReturn:
        report(LostProcessError, str(error))
        os._exit(1)

    collect_less()
    _handle_signals(signal.SIG_DFL)  # Python's handlers could not end the wait for the others.
    signal.signal(signal.SIGUSR1, lambda *_: None)
    threading.Thread(target=_deliver_one_signal, daemon=True).start()
    threading.Thread(target=_die_with, args=(launcher, folder), daemon=True).start()
    try:
        with cluster.translating_torch_errors(), plain_sdk_warnings():
            cluster.join(layout, give_up)
            _handle_signals(interrupt)
            result = import_name(function)(settings)
            _handle_signals(signal.SIG_IGN)
            print(end="", flush=True)
        report(None, result)
    except KeyboardInterrupt as error:
        report(Interrupted, getattr(error, "signal_number", signal.SIGINT))
    except _ERRORS as error:
        _handle_signals(signal.SIG_IGN)
        report(next(kind for kind in _ERRORS if isinstance(error, kind)), str(error))
        if isinstance(error, BrokenPipeError):
            flush_or_discard(sys.stdout)


def _handle_signals(handler: Any) -> None:
    for number in SIGNALS:
        signal.signal(number, handler)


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
