"""`podtune generate`: prompts in, text or JSON out."""

import itertools
import json
import os
import re
import stat
import sys
from contextlib import closing, suppress
from dataclasses import asdict, replace
from importlib import import_module
from typing import Iterable, Iterator, List, Optional

from rich.progress import MofNCompleteColumn, Progress

from podtune.console import printable, report_error, stderr, warn
from podtune.data.columns import Formats
from podtune.data.records import Prompt, read_piped_prompts, read_prompts
from podtune.distributed.cluster import Cluster
from podtune.errors import InputError, Interrupted
from podtune.generation.continuation import Continuation
from podtune.generation.generator import Generator
from podtune.generation.model import Model
from podtune.job import Job
from podtune.model_files.source import ModelSource
from podtune.settings import GenerateSettings


def run(settings: GenerateSettings) -> None:
    job = Job.open(settings)
    cluster, source = job.cluster, job.source
    gathered = cluster.on_first(lambda: _gather_prompts(settings, source))
    prompts = None if gathered is None else [text for text, _ in gathered]
    places = [place for _, place in gathered or ()]
    _advise(settings, source.formats, prompts)
    settings = replace(settings, batch_size=min(settings.batch_size, len(prompts or [""])))
    with closing(Generator(settings, job, prompts or (), places)) as generator:
        if prompts is None:
            converse(generator, cluster)
            return
        continuations = generator.stream(prompts, settings)
        # A reader wants each text from its start; a script with one question wants the answer.
        show_prompts = not generator.has_encoder and (sys.stdout.isatty() or len(prompts) > 1)
        for index, continuation in enumerate(_with_progress(continuations)):
            if not cluster.is_first:
                continuation.result()  # Every process takes part in every step.
            elif settings.json:
                print_json(continuation)
            elif show_prompts:
                print_text(continuation, opening=["\n" * bool(index), continuation.prompt])
            else:
                print_text(continuation)


def load_model(settings: GenerateSettings) -> Model:
    return Model(Generator(settings, Job.open(settings)))


def _gather_prompts(settings: GenerateSettings, source: ModelSource) -> Optional[List[Prompt]]:
    """None means that they will be typed, one at a time."""
    options = (settings.prompt_format, source.formats.prompt, settings.encoding)
    if settings.prompts not in (None, "-"):
        return read_prompts(str(settings.prompts), *options)
    is_typed = settings.prompt is None and sys.stdin is not None and sys.stdin.isatty()
    if settings.prompt is None and not is_typed:
        prompts = read_piped_prompts(sys.stdin.buffer.read() if sys.stdin else b"", *options)
        if not prompts:
            raise InputError("There is no prompt. Give --prompt, --prompts FILE or standard input.")
        return prompts
    if settings.prompt_format is not None:  # No error, since it may come from --config.
        warn(
            f"--prompt_format {settings.prompt_format!r} builds prompts from the columns of "
            "--prompts FILE or of a pipe. A typed prompt goes to the model exactly as written."
        )
    return None if settings.prompt is None else [Prompt(settings.prompt)]


def _advise(settings: GenerateSettings, formats: Formats, prompts: Optional[List[str]]) -> None:
    """Points out two slips that give poor text and no error."""
    for stop in settings.stop:
        if "\\n" in stop:
            warn(f"--stop {stop} has a backslash and an n. For a line break, shells take $'\\n'.")
    if formats.prompt is None or settings.prompt_format is not None:
        return
    wording = re.split(r"\{[^{}]*\}|[{}]", formats.prompt)
    if settings.prompt is None and prompts and all(words in prompts[0] for words in wording):
        return  # They were built from the format, or written to match it.
    answers = "" if formats.completion is None else f", to answer {formats.completion!r}"
    stderr.print(
        printable(
            f"{settings.model} was tuned on prompts of the form {formats.prompt!r}{answers}. "
            "Yours go to it exactly as written."
        )
    )


def _with_progress(continuations: List[Continuation]) -> Iterator[Continuation]:
    """A bar shows only where the results themselves do not."""
    wanted = len(continuations) > 1 and stderr.is_terminal and _goes_to_a_file()
    if not wanted:
        yield from continuations
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as progress:
        yield from progress.track(continuations, description="Prompts")


def _goes_to_a_file() -> bool:
    """Whatever reads a pipe may print to the terminal too."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except (OSError, ValueError):
        return False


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


def print_json(continuation: Continuation) -> None:
    """Everything outside printable ASCII is escaped, so the text is both safe and unaltered."""
    print(json.dumps(asdict(continuation.result())), flush=True)


def print_text(continuation: Continuation, opening: Iterable[str] = ()) -> None:
    for piece in itertools.chain(opening, continuation.pieces(), "\n"):
        encoding = sys.stdout.encoding or "utf-8"
        sys.stdout.write(printable(piece).encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
