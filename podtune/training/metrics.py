"""`metrics.jsonl`, from which the plot, TensorBoard's log and the closing summary all derive."""

import json
import math
from pathlib import Path
from typing import Any, Dict, List, Mapping, Sequence, Tuple

METRICS = "metrics.jsonl"

Line = Dict[str, Any]


def as_line(values: Mapping[str, Any]) -> Line:
    """JSON has no NaN or infinity, so those become null."""
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in values.items()
    }


def encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def read_metrics(folder: Path) -> List[Line]:
    """Without a last line that a full disk or a kill has cut short."""
    return [json.loads(line) for line in (folder / METRICS).read_bytes().split(b"\n")[:-1]]


def points(metrics: Sequence[Line], name: str) -> List[Tuple[int, float]]:
    """Each step that has a finite value of this field, and that value."""
    return [(line["step"], line[name]) for line in metrics if line.get(name) is not None]


def validation_losses(metrics: Sequence[Line]) -> List[Tuple[int, float]]:
    """The one before the first step counts as step 0's."""
    before = [(0, loss) for _, loss in points(metrics[:1], "initial_eval_loss")]
    return before + points(metrics, "eval_loss")
