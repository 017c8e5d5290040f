"""Suggest formats for a row whose columns podtune does not know."""

import re
import shlex
from typing import Any, Iterator, List, Tuple

from podtune.data.columns import Row, folded
from podtune.data.messages import is_chat

# Each of these is in the order of its parts in a prompt, or else of likelihood.
_PROMPTS = (
    *("prompt", "instruction", "context", "premise", "hypothesis", "input", "inputs", "question"),
    *("query", "problem", "source", "article", "document", "sentence", "text"),
)
_ANSWERS = (
    *("completion", "answer", "response", "output", "target", "targets", "summary", "solution"),
    *("reply", "chosen", "label", "answers"),
)
_NOT_TEXT = re.compile(r"(.* )?(id|idx|index|uuid|url)|unnamed: \d+|")
_USABLE = re.compile(r"[^{}\n]{1,40}")


def example_formats(row: Row) -> str:
    """Return flags that would make a training example of the row."""
    chats = [name for name, value in zip(row.names, row.values) if is_chat(value)]
    if chats:
        return f"--completion_format {_format(chats[:1])}"
    prompt, answer = _sides(row)
    if not prompt:
        return f"--completion_format {_format(answer)}"
    return f"--prompt_format {_format(prompt)} --completion_format {_format(answer, ' ')}"


def prompt_format(row: Row) -> str:
    """Return a flag that would make a prompt of the row."""
    prompt, answer = _sides(row)
    return f"--prompt_format {_format(prompt or answer)}"


def _sides(row: Row) -> Tuple[List[str], List[str]]:
    """Guess the columns of the prompt, and that of the answer: by name, or the first and last."""
    paths = [
        path
        for name, value in zip(row.names, row.values)
        for path in _paths(name.strip(), value)
        if _USABLE.fullmatch(path) and not _NOT_TEXT.fullmatch(folded(path))
    ]
    if not paths:
        return ["question"], ["answer"]

    def named(words: Tuple[str, ...]) -> List[str]:
        return [path for word in words for path in paths if folded(path).split(".")[0] == word]

    prompt = named(_PROMPTS)
    unnamed = [path for path in paths if path not in prompt]
    answer = named(_ANSWERS)[:1] or (unnamed or paths)[-1:]
    others = [path for path in prompt if path not in answer]
    return others or [path for path in paths if path not in answer][:1], answer


def _paths(name: str, value: Any) -> Iterator[str]:
    """Yield the dotted name of each text in a value. A list is known by its first item."""
    if isinstance(value, tuple):
        for key, part in value:
            yield from _paths(f"{name}.{key}", part)
    elif isinstance(value, list):
        for part in value[:1]:
            yield from _paths(f"{name}.0", part)
    else:
        yield name


def _format(columns: List[str], start: str = "") -> str:
    return shlex.quote(start + " ".join(f"{{{column}}}" for column in columns))
