"""The command line: flags in, an exit status out."""

import io
import signal
import sys
import time
from typing import Any, Dict, List, Optional, Sequence

from podtune import __version__, usage
from podtune.commands import COMMANDS, Command
from podtune.console import flush_or_discard, plain_sdk_warnings, report_error, stderr
from podtune.distributed.signals import handling, interrupt
from podtune.distributed.worker import import_name
from podtune.errors import InputError, RunError
from podtune.garbage import collect_less
from podtune.place import find_place, is_first_process
from podtune.settings import resolve, suggest

_HEAD_START = 5.0  # Seconds.


def main(argv: Optional[Sequence[str]] = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale has every character.
    collect_less()
    words = list(sys.argv[1:] if argv is None else argv)
    # Under a launcher these must kill, since an exception could not end a collective.
    unwinding = () if find_place().launcher else (signal.SIGTERM, signal.SIGHUP)
    try:
        with handling(interrupt, *unwinding), plain_sdk_warnings():
            _dispatch(words)
        print(end="", flush=True)
    except InputError as error:
        return _fail(str(error), 2)
    except ModuleNotFoundError as error:
        if error.name != "popxl_addons":
            raise
        return _fail(str(error), 2)
    except BrokenPipeError:
        flush_or_discard(sys.stdout)
        return 1
    except (RunError, OSError) as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail(f"Out of memory. {COMMANDS[words[0]].memory_advice}".rstrip(), 1)
    except KeyboardInterrupt as error:
        stderr.print("Interrupted.")
        return 128 + getattr(error, "signal_number", signal.SIGINT)
    finally:
        flush_or_discard(sys.stderr)
    return 0


def _fail(message: str, status: int) -> int:
    if find_place().local_rank:
        # If the host's first process fails too, it says why and the launcher ends this one.
        time.sleep(_HEAD_START)
    report_error(message)
    return status


def _dispatch(argv: List[str]) -> None:
    if not argv:
        raise InputError(f"Give a command: {', '.join(COMMANDS)}. `podtune --help` says more.")
    name, *words = argv
    if name in ("-h", "--help"):
        print(usage.overview())
    elif name == "--version":
        print(f"podtune {__version__}")
    elif name not in COMMANDS:
        raise InputError(f"There is no command {name}. {suggest(name, COMMANDS)}")
    else:
        flags = usage.parse_flags(name, words)
        if flags is None:
            print(usage.help_on(name), end="")
        else:
            _run(COMMANDS[name], flags)


def _run(command: Command, flags: Dict[str, Any]) -> None:
    settings = resolve(command.settings, **flags)
    result = command.execute(settings)
    if command.show and is_first_process():
        import_name(command.show)(result, settings)
