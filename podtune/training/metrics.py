"""Read and review `metrics.jsonl`, and mirror it in a TensorBoard log."""

import json
import math
import shutil
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Sequence, Tuple

from podtune.console import counted, warn
from podtune.errors import InputError
from podtune.model_files.utf8_paths import utf8_path

METRICS = "metrics.jsonl"

Line = Dict[str, Any]

_NOTABLY_WORSE = 1.05  # A ratio of validation losses.
_NOISE = 0.05  # In nats. A loss near zero wanders by much more than that ratio.
_LOG_FOLDER, _LOG_SUFFIX = "tensorboard", ".podtune"
_TAGS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "learning_rate": "train/learning_rate",
    "tokens_per_second": "train/tokens_per_second",
    "margin": "train/margin",
    "accuracy": "train/accuracy",
    "eval_loss": "eval/loss",
    "eval_margin": "eval/margin",
    "eval_accuracy": "eval/accuracy",
    "eval_exact_match": "eval/exact_match",
}


def as_line(values: Mapping[str, Any]) -> Line:
    """Replace NaN and infinity, which JSON lacks, with None."""
    return {
        name: value if value is not None and math.isfinite(value) else None
        for name, value in values.items()
    }


def encode(line: Line) -> bytes:
    return json.dumps(line).encode() + b"\n"


def read_metrics(folder: Path) -> List[Line]:
    """Read every line but a last one that a full disk or a kill has cut short."""
    return [json.loads(line) for line in (folder / METRICS).read_bytes().split(b"\n")[:-1]]


def points(metrics: Sequence[Line], name: str) -> List[Tuple[int, float]]:
    """Return (step, value) for each step at which the field is finite."""
    return [(line["step"], line[name]) for line in metrics if line.get(name) is not None]


def validation_losses(metrics: Sequence[Line]) -> List[Tuple[int, float]]:
    """Return (step, loss) for each validation. The one before training is step 0's."""
    before = [(0, loss) for _, loss in points(metrics[:1], "initial_eval_loss")]
    return before + points(metrics, "eval_loss")


def review(run: Path) -> Dict[str, Any]:
    """Warn of skipped steps and overfitting, and return the first and last validation scores."""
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


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError(
            "--tensorboard needs the tensorboard package. Run `pip install tensorboard`, "
            "or leave the flag out: every run writes metrics.jsonl and loss.png."
        )


class EventLog:
    """A run's TensorBoard log. It replaces any earlier one, so that no step appears twice."""

    def __init__(self, run: Path) -> None:
        self._folder = run / _LOG_FOLDER
        self._writer: Any = None  # Opened late, since a run without steps must leave no file.
        self._opened = ExitStack()
        _remove_log(run)

    def add(self, lines: Sequence[Line]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        if not lines:
            return
        self._folder.mkdir(exist_ok=True)  # The user may have cleared the logs meanwhile.
        if self._writer is None:
            folder = self._opened.enter_context(utf8_path(self._folder))
            writer = SummaryWriter(folder, filename_suffix=_LOG_SUFFIX)
            self._writer = self._opened.enter_context(writer)
        for line in lines:
            for step, prefix in ((0, "initial_"), (line["step"], "")):
                for name, tag in _TAGS.items():
                    if line.get(prefix + name) is not None:
                        self._writer.add_scalar(tag, line[prefix + name], step)
        self._writer.flush()

    def close(self) -> None:
        with suppress(OSError):  # `add` has raised it already.
            self._opened.close()


def replace_log(run: Path, replacement: Path) -> None:
    """Remove a run's TensorBoard log, and copy in the replacement's if it has one."""
    _remove_log(run)
    for path in _log_files(replacement):
        (run / _LOG_FOLDER).mkdir(exist_ok=True)
        shutil.copy(path, run / _LOG_FOLDER)


def _remove_log(run: Path) -> None:
    for path in _log_files(run):
        path.unlink()
        with suppress(OSError):  # The user may keep other logs there.
            path.parent.rmdir()


def _log_files(run: Path) -> List[Path]:
    return list((run / _LOG_FOLDER).glob(f"events.out.tfevents.*{_LOG_SUFFIX}"))
