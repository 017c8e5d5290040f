"""`podtune generate`: prompts in, text or JSON out."""

import itertools
import json
import os
import re
import stat
import sys
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, replace
from importlib import import_module
from typing import Any, Callable, Dict, Iterable, List, Optional

from podtune.console import counted, printable, report_error, stderr, warn
from podtune.data.columns import Formats
from podtune.data.records import Prompt, read_piped_prompts, read_prompts
from podtune.distributed.cluster import Cluster
from podtune.errors import InputError, Interrupted
from podtune.generation.engine import Engine
from podtune.generation.model import Model
from podtune.generation.request import Options, RequestBuilder
from podtune.generation.text import Token, result_of
from podtune.job import Job
from podtune.model_files.source import ModelSource
from podtune.progress import Progress
from podtune.settings import GenerateSettings


def run(settings: GenerateSettings) -> None:
    job = _open(settings)
    found = job.cluster.on_first(lambda: _read_prompts(settings, job.source))
    prompts, places = [text for text, _ in found], [place for _, place in found]
    _warn_of_likely_mistakes(settings, job.source.formats, prompts)
    count = max(1, len(prompts)) * settings.num_return_sequences
    options = replace(Options.of(settings), batch_size=min(settings.batch_size, count))
    builder = RequestBuilder(job, options)
    if not prompts:
        if options.is_chat:  # Refuse a bad template or model before weights load.
            job.cluster.on_all(lambda: builder.leaves_room([_turn("user", "Hello")], options))
        with closing(Engine.load(job, builder, options)) as engine:
            _converse(engine, builder, options, job.cluster, settings)
        return

    requests = builder.build(prompts, options, places=places)  # It refuses before weights load.
    # A reader wants each text from its start; a script with one question wants the answer.
    echoes = not job.config.encoder and (sys.stdout.isatty() or len(prompts) > 1)
    shows_progress = count > 1 and stderr.is_terminal and _stdout_is_a_file()
    engine = Engine.load(job, builder, options, requests)
    bar = Progress("Prompts", count) if shows_progress else nullcontext()
    with closing(engine), bar as progress:
        for index, (prompt, tokens) in enumerate(engine.stream(requests, options.batch_size)):
            echo = _echo(prompt, options, is_alone=len(prompts) == 1)
            opening = "\n" * bool(index) + echo if echoes else ""
            _print_output(prompt, tokens, job.cluster, settings, opening)
            if progress:
                progress.show(index + 1)


def load_model(
    settings: GenerateSettings,
    draws_afresh: bool = False,
    load_engine: Callable[[Job, RequestBuilder, Options], Engine] = Engine.load,
) -> Model:
    job, options = _open(settings), Options.of(settings)
    options = replace(options, seed=None) if draws_afresh else options
    builder = RequestBuilder(job, options)
    return Model(load_engine(job, builder, options), builder, options)


def _open(settings: GenerateSettings) -> Job:
    job = Job.open(settings)
    job.cluster.on_all(lambda: job.source.take_chat_template(settings.chat_template))
    return job


def _echo(prompt: Any, options: Options, is_alone: bool) -> str:
    """Return what goes before a new text: its prompt, or among several chats the question."""
    if isinstance(prompt, str) and not options.is_chat:
        return prompt
    question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return "" if is_alone else f">>> {question}\n"


def _read_prompts(settings: GenerateSettings, source: ModelSource) -> List[Prompt]:
    """Return the prompts of the flag, file or pipe, or none if they will be typed."""
    options = (settings.prompt_format, source.formats.prompt, settings.encoding)
    if settings.prompts is not None and settings.prompts != "-":
        return read_prompts(settings.prompts, *options)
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
    return [] if settings.prompt is None else [Prompt(settings.prompt)]


def _warn_of_likely_mistakes(
    settings: GenerateSettings, formats: Formats, prompts: List[Any]
) -> None:
    for stop in settings.stop:
        if "\\n" in stop:
            warn(f"--stop {stop} has a backslash and an n. For a line break, shells take $'\\n'.")
    has_chats = any(not isinstance(prompt, str) for prompt in prompts)
    if formats.prompt is None or settings.prompt_format is not None or has_chats:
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


def _stdout_is_a_file() -> bool:
    """Only then is a bar safe: it would garble a terminal, where a pipe's reader may print too."""
    try:
        return stat.S_ISREG(os.fstat(sys.stdout.fileno()).st_mode)
    except (OSError, ValueError):
        return False


def _converse(
    engine: Engine,
    builder: RequestBuilder,
    options: Options,
    cluster: Cluster,
    settings: GenerateSettings,
) -> None:
    """Answer typed prompts until the end of the input. In a chat, each follows the earlier ones.

    Ctrl-C cancels an answer, but it ends a job of several processes, which could not all cancel
    at the same step.
    """
    with suppress(ImportError):
        import_module("readline")  # It gives `input` editing and history.
    alone = cluster.count == 1
    stderr.print(
        f"Type a {'message' if options.is_chat else 'prompt'}. End a line with \\ to add another. "
        f"{'Ctrl-C stops an answer, and ' if alone else ''}Ctrl-D leaves."
    )
    answered = 0
    history: List[Dict[str, str]] = []
    while True:
        try:
            prompt = cluster.on_first(_ask)
            if prompt is None:
                return
            asked = [*history, _turn("user", prompt)]
            kept = _recent(asked, builder, options)
            requests = builder.build([kept if options.is_chat else prompt], options, answered)
            answered += 1
            if forgotten := (len(asked) - len(kept)) // 2:
                stderr.print(f"The context is full: forgetting {counted(forgotten, 'exchange')}.")
            with closing(engine.stream(requests, options.batch_size)) as outputs:
                answer, *_ = [_print_output(*output, cluster, settings) for output in outputs]
            if options.is_chat:
                history = [*kept, _turn("assistant", answer.strip())]
        except InputError as error:
            if cluster.is_first:
                report_error(str(error))
        except KeyboardInterrupt as signal:
            if isinstance(signal, Interrupted) or not alone:
                raise
            stderr.print()


def _recent(
    messages: List[Dict[str, str]], builder: RequestBuilder, options: Options
) -> List[Dict[str, str]]:
    """Drop the oldest exchanges, until there is room for an answer or only the question is left."""
    while len(messages) > 1 and not builder.leaves_room(messages, options):
        messages = messages[2:]
    return messages


def _turn(role: str, content: str) -> Dict[str, str]:
    return {"role": role, "content": content}


def _ask() -> Optional[str]:
    """Return the next prompt that is not blank, or None at the end of the input."""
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


def _print_output(
    prompt: Any,
    tokens: Iterable[Token],
    cluster: Cluster,
    settings: GenerateSettings,
    opening: str = "",
) -> str:
    """Print a line of JSON, or else `opening` and then the text as it comes. Return the text."""
    tokens, again = itertools.tee(tokens)
    if cluster.is_first and not settings.json:
        encoding = sys.stdout.encoding or "utf-8"
        for piece in itertools.chain([opening], (t.text for t in tokens if t.text), "\n"):
            sys.stdout.write(printable(piece).encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
    result = result_of(prompt, again)  # Every process takes part in every step.
    if cluster.is_first and settings.json:
        # All but printable ASCII is escaped, so the text is both safe and unaltered.
        print(json.dumps(asdict(result)), flush=True)
    is_constrained = settings.json_schema or settings.regex or settings.choices
    if result.finish_reason == "length" and is_constrained:
        warn("The text ran out of tokens, so it may be incomplete. Raise --max_new_tokens.")
    return result.text
