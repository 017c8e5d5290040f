"""The settings that a run derives when they are not given, and what each follows from."""

import json
import re
from typing import Any, Dict, Mapping, Set

from .declared import FinetuneSettings, Settings

_MEMORY = ("offload", "recompute", "micro_batch_size", "micro_batches_per_pass")
_WORKLOAD = (
    *("model", "revision", "base_model", "job", "quantize", "lora_rank", "lora_targets"),
    *("batch_size", "sequence_length", "sequence_parallel", "attention_serialisation"),
    *("tp", "dp", "instances", "device", "precision", "ipus", "ipu_memory", "remote_memory"),
)
_KIND_OF_DATA = ("data", "completion_format")  # Preferences have defaults of their own.
_SOURCES = {
    "device": (),
    "precision": ("device",),
    "sequence_length": ("model", "revision", "base_model"),
    "learning_rate": ("lora_rank", *_KIND_OF_DATA),
    "dropout": _KIND_OF_DATA,
    "lora_alpha": ("model", "revision", "lora_rank"),  # An adapter brings its alpha and targets.
    "lora_targets": ("model", "revision"),
    **dict.fromkeys(_MEMORY, _WORKLOAD + _MEMORY),
}
# A comment, so that every key of the file remains a setting.
_HEADING = "# These were derived. Unless edited above, they follow flags that override this file.\n"
_COMMENT = re.compile(r"[\r\n]\s*# derived: (\{[^{}]*\})")


def as_comment(given: FinetuneSettings, resolved: FinetuneSettings) -> str:
    """Return the lines that record which of a run's settings were derived, and as what."""
    inherited = getattr(given, "_derived", ())
    derived = {
        name: getattr(resolved, name)
        for name in _SOURCES
        if getattr(resolved, name) != getattr(given, name) or name in inherited
    }
    return f"{_HEADING}# derived: {json.dumps(derived)}\n" if derived else ""


def read_comment(text: str, values: Mapping[str, Any]) -> Set[str]:
    """Return the names of a file's values that were derived, and have not been edited since."""
    found = _COMMENT.search(text)
    try:
        recorded: Dict[str, Any] = json.loads(found[1]) if found else {}
    except ValueError:  # Someone's own comment.
        return set()
    names = recorded.keys() & values.keys() & _SOURCES.keys()
    return {name for name in names if json.dumps(recorded[name]) == json.dumps(values[name])}


def outdated(derived: Set[str], changed: Set[str]) -> Set[str]:
    """Return the derived settings that follow from one that has changed."""
    return {name for name in derived if changed.intersection(_SOURCES[name])}


def mark(settings: Settings, derived: Set[str]) -> None:
    """Remember which values an earlier run derived, so that the next run's file says so too."""
    object.__setattr__(settings, "_derived", derived)
