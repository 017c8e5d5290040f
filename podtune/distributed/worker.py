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
from podtune import cluster
from podtune.console import plain_sdk_warnings
from podtune.errors import InputError, Interrupted, RunError
from podtune.distributed.lifelines import LostProcessError
from podtune.place import find_place
from podtune.settings import EvaluateSettings, FinetuneSettings, GenerateSettings, VerifySettings


SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ERRORS = (InputError, LostProcessError, RunError, BrokenPipeError, OSError, MemoryError)


def _finetune(settings: FinetuneSettings) -> Dict[str, Any]:
    from podtune.commands.finetune import finetune

    return asdict(finetune(**asdict(settings)))


def _evaluate(settings: EvaluateSettings) -> Dict[str, Any]:
    from podtune.commands.evaluate import evaluate

    return asdict(evaluate(**asdict(settings)))


#: Each command's settings, and the module and name of the function that takes them.
COMMANDS = {
    "finetune": (FinetuneSettings, __name__, "_finetune"),
    "evaluate": (EvaluateSettings, __name__, "_evaluate"),
    "generate": (GenerateSettings, "podtune.commands.generate", "run"),
    "verify": (VerifySettings, "podtune.commands.verify", "verify"),
}


class Report(NamedTuple):
    result: Any
    error: Optional[BaseException]


def write_job(folder: Path, command_name: str, settings: Dict[str, Any]) -> None:
    job = [os.getpid(), command_name, *COMMANDS[command_name][1:], settings]
    (folder / "job.json").write_text(json.dumps(job))


def read_report(folder: Path, rank: int) -> Optional[Report]:
    """A worker that died has left none."""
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
    launcher, command_name, module, function, values = json.loads((folder / "job.json").read_text())
    settings = COMMANDS[command_name][0](**values)

    def report(kind: Optional[type], value: Any) -> None:
        text = json.dumps([kind and kind.__name__, value], default=os.fspath)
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
        with cluster.naming_lost_processes(), plain_sdk_warnings():
            cluster.join(settings, give_up)
            _handle_signals(interrupt)
            result = getattr(import_module(module), function)(settings)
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
    """A batch scheduler signals the workers as well as the launcher, which must not count twice.

    So the signals are blocked in every thread from the start, and this one lets the first through.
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
