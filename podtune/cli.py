"""The command line: flags in, an exit status out."""

import argparse
import io
import os
import shlex
import shutil
import signal
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, List, NamedTuple, NoReturn, Optional, Sequence

from podtune import __version__, launch, worker
from podtune.cluster import naming_lost_processes
from podtune.console import printable, report_error, stderr
from podtune.errors import InputError, RunError
from podtune.place import find_place, is_first_process
from podtune.settings import (
    ConvertSettings,
    FinetuneSettings,
    GenerateSettings,
    ModelSettings,
    PlanSettings,
    VerifySettings,
    resolve,
    suggest,
)

_HEAD_START = 5.0  # Seconds.


def main(argv: Optional[Sequence[str]] = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every locale has every character.
    try:
        with naming_lost_processes(), _unwinding_at_sigterm():
            _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except InputError as error:
        return _fail(str(error), 2)
    except BrokenPipeError:
        # Python flushes standard output again as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (RunError, OSError) as error:
        return _fail(str(error), 1)
    except MemoryError:
        return _fail("Out of memory. `podtune plan` with the same flags says what to change.", 1)
    except KeyboardInterrupt as error:
        stderr.print("Interrupted.")
        return 128 + getattr(error, "signal_number", signal.SIGINT)
    return 0


@contextmanager
def _unwinding_at_sigterm() -> Iterator[None]:
    """Not under a launcher, whose SIGTERM must also end a process that waits for another."""
    if find_place().launcher or threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, worker.interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _fail(message: str, status: int) -> int:
    if find_place().local_rank:
        # If the host's first process fails too, it says why and the launcher ends this one.
        time.sleep(_HEAD_START)
    report_error(message)
    return status


def _finetune(flags: Dict[str, Any]) -> None:
    from podtune.finetuning.run import finetune

    run = finetune(**flags)
    if run.model is None or not is_first_process():
        return
    command = [*_generate_command(), "--model", str(run.model)]
    if run.settings.tp > 1:
        command += ["--tp", str(run.settings.tp)]
    if run.settings.device != "cpu":
        command += ["--device", run.settings.device]
    command += ["--prompt", run.prompt]
    print(printable(f"Saved the model in {run.model}. Try it:\n{shlex.join(command)}"))


def _generate(flags: Dict[str, Any]) -> None:
    settings = resolve(GenerateSettings, **flags)
    if launch.needs_launch(settings):
        launch.run("generate", settings)
    else:
        import_module("podtune.generation.command").run(settings)


def _generate_command() -> List[str]:
    """How to start `generate` in the way that this process was started."""

    def shortest(program: str) -> str:
        name = os.path.basename(program)
        return name if shutil.which(name) == program else program

    script = Path(sys.argv[0])
    if script.name == "podtune":
        return [shortest(sys.argv[0]), "generate"]
    if script.name == "run_finetune.py":
        return [shortest(sys.executable), str(script.with_name("run_inference.py"))]
    return [shortest(sys.executable), "-m", "podtune", "generate"]


def _runner(settings_class: type, module: str) -> Callable[[Dict[str, Any]], None]:
    """Checks the settings before it imports the module, which brings in PyTorch."""

    def run(flags: Dict[str, Any]) -> None:
        settings: Any = resolve(settings_class, **flags)
        import_module(module).run(settings)

    return run


class _Command(NamedTuple):
    settings: type
    run: Callable[[Dict[str, Any]], None]
    summary: str
    example: str


_COMMANDS = {
    "finetune": _Command(
        FinetuneSettings,
        _finetune,
        "Fine-tune a model on a file of examples.",
        "--model EleutherAI/gpt-neo-125m --data train.jsonl --output run",
    ),
    "generate": _Command(
        GenerateSettings,
        _generate,
        "Continue one prompt or many.",
        "--model run/model --prompt 'Once upon a time'",
    ),
    "verify": _Command(
        VerifySettings,
        _runner(VerifySettings, "podtune.verification.command"),
        "Compare a model, as split, with Transformers.",
        "--model EleutherAI/gpt-neo-125m --tp 4",
    ),
    "plan": _Command(
        PlanSettings,
        _runner(PlanSettings, "podtune.planning.command"),
        "Show a job's layout and memory, without loading weights.",
        "--config pod16",
    ),
    "convert": _Command(
        ConvertSettings,
        _runner(ConvertSettings, "podtune.files.convert"),
        "Write any readable model or checkpoint as a Hugging Face folder.",
        "--model old-download --output gpt-j",
    ),
}


def _dispatch(argv: List[str]) -> None:
    if not argv:
        raise InputError(f"Give a command: {', '.join(_COMMANDS)}. `podtune --help` says more.")
    name, *words = argv
    if name in ("-h", "--help"):
        print(_overview())
    elif name == "--version":
        print(f"podtune {__version__}")
    elif name not in _COMMANDS:
        raise InputError(f"There is no command {name}. {suggest(name, _COMMANDS)}")
    else:
        command = _COMMANDS[name]
        parser = _parser(name, command)
        arguments = _join_values(words, command)
        if "--help" in arguments:
            print(parser.format_help(), end="")
        else:
            flags = vars(parser.parse_args(arguments))
            # Before Python 3.13, argparse turns the value "--" into an empty list.
            command.run({name: "--" if value == [] else value for name, value in flags.items()})


def _overview() -> str:
    lines = [
        "usage: podtune COMMAND [FLAGS]\n",
        "Fine-tune and run GPT-J-class language models with tensor parallelism.\n",
        *(f"  {name:8}  {command.summary}" for name, command in _COMMANDS.items()),
        "\n`podtune COMMAND --help` lists the flags. For a trial that needs no network:\n",
        "  podtune finetune --config tiny",
    ]
    return "\n".join(lines)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(" ".join(message.split()))


def _parser(name: str, command: _Command) -> _Parser:
    """Values stay text here. The settings convert them, just as they do those of a YAML file."""
    parser = _Parser(
        usage=f"podtune {name} [FLAGS]",
        description=command.summary,
        epilog=f"Example:\n  podtune {name} {command.example}",
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--config", metavar="NAME_OR_FILE", help="A preset, or YAML whose keys are these flags."
    )
    groups: Dict[str, Any] = {}
    model_settings = {setting.name for setting in fields(ModelSettings)}
    for setting in sorted(fields(command.settings), key=lambda s: s.name not in model_settings):
        title, kind, text = (setting.metadata[key] for key in ("group", "kind", "help"))
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        if setting.default not in (None, ()) and setting.default is not False:
            text += f" Default: {str(setting.default).lower()}."
        switch = {"nargs": "?", "const": "true"} if kind.type is bool else {}
        switch = {"action": "append"} if kind.many else switch
        groups[title].add_argument(f"--{setting.name}", metavar=kind.metavar, help=text, **switch)
    return parser


def _join_values(words: List[str], command: _Command) -> List[str]:
    """Spell each flag as `--some_name=value`, so that a value may begin with a dash."""
    known = ["--config", "--help", *(f"--{setting.name}" for setting in fields(command.settings))]
    arguments: List[str] = []
    for word in words:
        name, equals, value = word.partition("=")
        flag = "--help" if word == "-h" else name[:2] + name[2:].replace("-", "_")
        last = arguments[-1] if arguments else ""
        is_text = last in (
            "--prompt",
            "--stop",
            "--prompt_format",
            "--completion_format",
        ) or not word.startswith("--")
        if flag in known:
            arguments.append(flag + equals + value)
        elif last in known and last != "--help" and is_text:
            arguments[-1] += f"={word}"
        elif word.startswith("-"):
            raise InputError(f"There is no flag {name}. {suggest(flag, known)}")
        else:
            raise InputError(
                f"{word!r} belongs to no flag. Put a flag before it, or quote text that has spaces."
            )
    return arguments
