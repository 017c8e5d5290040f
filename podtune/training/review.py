"""A look back over a finished run's metrics."""

from pathlib import Path
from typing import Any, Dict, Iterator, Sequence

from podtune.console import counted, warn
from podtune.training.metrics import Line, read_metrics, validation_losses

_NOTABLY_WORSE = 1.05  # A ratio of validation losses.
_NOISE = 0.05  # In nats. A loss near zero wanders by much more than that ratio.


def review(run: Path) -> Dict[str, Any]:
    """Warns of what went badly. Returns the first and the last validation, as fields of a `Run`."""
    metrics = read_metrics(run)
    for concern in _concerns(metrics):
        warn(concern)
    names = ("eval_loss", "eval_exact_match")
    before = {f"initial_{name}": metrics[0].get(f"initial_{name}") for name in names}
    return {**before, **{name: metrics[-1].get(name) for name in names}}


def _concerns(metrics: Sequence[Line]) -> Iterator[str]:
    skipped = sum(line["skipped"] for line in metrics)
    if skipped:
        yield f"Skipped {counted(skipped, 'step')} in all. metrics.jsonl says which."
    if "eval_loss" not in metrics[-1]:
        return
    last = metrics[-1]["eval_loss"]
    if last is None:
        yield "The last validation loss was not finite. Try `podtune evaluate --precision float32`."
        return
    step, best = min(validation_losses(metrics), key=lambda point: point[1])
    if last > max(best * _NOTABLY_WORSE, best + _NOISE):
        when = f"after step {step:,}" if step else "before training"
        cure = "A shorter run" if step else "A lower --learning_rate"
        yield (
            f"The validation loss was lowest {when} ({best:.4f}), and has risen since. "
            f"{cure}, or more data, may give a better model."
        )
