"""Spell a run's scores and settings for a reader, whichever of them it has."""

import math
from typing import Any, Iterable, Mapping, Optional

from podtune.training.metrics import EVAL, Line

_SHARES = ("exact_match", "accuracy")


def scores_of(line: Mapping[str, Any], prefix: str = EVAL) -> Line:
    """Return a line's validation scores, named without the prefix."""
    return {name[len(prefix) :]: value for name, value in line.items() if name.startswith(prefix)}


def is_telling(name: str, values: Iterable[Optional[float]]) -> bool:
    """Free text hardly ever matches exactly, and then that score is only noise."""
    return not name.endswith("exact_match") or any(values)


def label(name: str) -> str:
    return name.replace("_", " ")


def figure(name: str, value: Optional[float]) -> str:
    if value is None or not math.isfinite(value):
        return "not finite"
    return format(value, ".1%" if name.endswith(_SHARES) else ".4f")


def as_text(value: Any) -> str:
    """Spell a setting's value as its flag would take it."""
    if isinstance(value, (list, tuple)):
        return ",".join(value)
    if isinstance(value, float):
        return f"{value:.10g}"
    return str(value).lower() if isinstance(value, bool) else str(value)
