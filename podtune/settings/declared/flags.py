"""A function for each section of `--help`, which declares a flag there."""

from dataclasses import field
from typing import Any, Callable, List

from podtune.settings.kinds import (
    Kind,
)

#: The sections of `--help`. What a user must give comes first, and what can be left out last.
GROUPS: List[str] = []


def _group(title: str) -> Callable[[Any, Kind, str], Any]:
    """Return a function that declares a flag in a new section, from its default, kind and help."""
    GROUPS.append(title)
    return lambda default, kind, help: field(
        default=default, metadata={"group": title, "kind": kind, "help": help}
    )


model, plan, data, answers = map(_group, ["Model", "Plan", "Data", "Answers"])
prompts, chat = map(_group, ["Prompts", "Chat"])
decoding, run, validation, lora = map(_group, ["Decoding", "Run", "Validation", "LoRA"])
server, form, draft, tasks = map(_group, ["Server", "Constraints", "Drafts", "Tasks"])
optimiser, check, result = map(_group, ["Optimiser (AdamW)", "Check", "Result"])
device, memory, pod = map(_group, ["Device", "Memory", "IPU pod"])
