"""The body of `podtune generate`: prompts in, text or JSON out."""

import json
import sys
from dataclasses import asdict, replace
from typing import List

from podtune.cluster import join
from podtune.console import printable, stderr
from podtune.data.records import read_prompts
from podtune.errors import InputError
from podtune.generation.continuation import Continuation
from podtune.generation.model import Model
from podtune.settings import GenerateSettings


def run(settings: GenerateSettings) -> None:
    cluster = join(settings)
    prompts = cluster.on_first(lambda: _gather_prompts(settings))
    settings = replace(settings, batch_size=min(settings.batch_size, len(prompts)))
    with Model(settings, expected_prompts=prompts) as model:
        continuations = model.stream(prompts, settings)
        if not cluster.is_first:
            for continuation in continuations:
                continuation.result()  # Every process takes part in every step.
        elif settings.json:
            for continuation in continuations:
                print(json.dumps(asdict(continuation.result())), flush=True)
        else:
            _print_text(continuations)


def _gather_prompts(settings: GenerateSettings) -> List[str]:
    if settings.prompt is not None:
        return [settings.prompt]
    if settings.prompts is not None:
        return read_prompts(settings.prompts)
    if sys.stdin.isatty():
        stderr.print("Type one prompt a line, then Ctrl-D on an empty line.")
    try:
        lines = sys.stdin.read().lstrip("\N{BYTE ORDER MARK}").split("\n")
    except UnicodeDecodeError:
        raise InputError("Standard input is not valid text. Convert it to UTF-8.") from None
    prompts = [line.rstrip("\r") for line in lines if line.strip()]
    if not prompts:
        raise InputError("There is no prompt. Give --prompt, --prompts FILE or standard input.")
    return prompts


def _print_text(continuations: List[Continuation]) -> None:
    # A reader wants each text from its start; a script that asked one question wants the answer.
    show_prompts = sys.stdout.isatty() or len(continuations) > 1
    for index, continuation in enumerate(continuations):
        if index:
            _write("\n")
        if show_prompts:
            _write(continuation.prompt)
        for piece in continuation.pieces():
            _write(piece)
        _write("\n")


def _write(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(printable(text).encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()
