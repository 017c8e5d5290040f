"""Answering prompts as they are typed, with the model loaded once."""

import sys
from contextlib import suppress
from importlib import import_module
from typing import List, Optional

from podtune.cluster import Cluster
from podtune.console import report_error, stderr
from podtune.errors import InputError, Interrupted
from podtune.generation.continuation import Continuation
from podtune.generation.generator import Generator
from podtune.generation.output import print_json, print_text


def converse(generator: Generator, cluster: Cluster) -> None:
    """Several processes cannot drop an answer at the same instant, so there Ctrl-C ends the job."""
    with suppress(ImportError):
        import_module("readline")  # It gives `input` editing and history.
    alone = cluster.count == 1
    stderr.print(
        "Type a prompt. End a line with \\ to add another. "
        f"{'Ctrl-C stops an answer, and ' if alone else ''}Ctrl-D leaves."
    )
    answered = 0
    while True:
        try:
            prompt = cluster.on_first(_ask)
            if prompt is None:
                return
            [continuation] = generator.stream([prompt], generator.settings, answered)
            answered += 1
            _answer(continuation, generator, cluster)
        except InputError as error:
            if cluster.is_first:
                report_error(str(error))
        except KeyboardInterrupt as signal:
            if isinstance(signal, Interrupted) or not alone:
                raise
            stderr.print()


def _ask() -> Optional[str]:
    """The next prompt that is not blank, or None at the end of the input."""
    lines: List[str] = []
    while True:
        try:
            line = _read_line("... " if lines else ">>> ")
        except EOFError:
            stderr.print()
            return None
        if line.endswith("\\"):
            lines.append(line[:-1])
        elif lines or line.strip():
            return "\n".join([*lines, line])


def _read_line(marker: str) -> str:
    try:
        if sys.stdout.isatty():
            return input(marker)
        stderr.print(marker, end="")  # `input` would put it among the results.
        return input()
    except UnicodeDecodeError:
        raise InputError("The prompt is not valid text. Set the terminal to UTF-8.") from None


def _answer(continuation: Continuation, generator: Generator, cluster: Cluster) -> None:
    if not cluster.is_first:
        continuation.result()
    elif generator.settings.json:
        print_json(continuation)
    else:
        print_text(continuation)
