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
EVAL, INITIAL = "eval_", "initial_"  # Prefixes: of a validation's fields, and of the first one's.
STOPPED = "stopped"  # Marks the line at which a callback ended the run.

Line = Dict[str, Any]

_NOTABLY_WORSE = 1.05  # A ratio of validation losses.
_NOISE = 0.05  # In nats. A loss near zero wanders by much more than that ratio.
_LOG_FOLDER, _LOG_SUFFIX = "tensorboard", ".podtune"
_NOT_LOGGED = ("step", "tokens", "skipped", STOPPED)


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
    *whole, rest = (folder / METRICS).read_text("utf-8-sig").split("\n")
    lines = [json.loads(line) for line in whole if line.strip()]
    with suppress(ValueError):
        lines.append(json.loads(rest))
    return lines


def points(metrics: Sequence[Line], name: str) -> List[Tuple[int, float]]:
    """Return (step, value) for each step at which the field is finite."""
    return [(line["step"], line[name]) for line in metrics if line.get(name) is not None]


def validation_losses(metrics: Sequence[Line]) -> List[Tuple[int, float]]:
    """Return (step, loss) for each validation. The one before training is step 0's."""
    before = [(0, loss) for _, loss in points(metrics[:1], "initial_eval_loss")]
    return before + points(metrics, "eval_loss")


def review(run: Path) -> Line:
    """Warn of skipped steps and overfitting. Return the last line, with the initial scores."""
    metrics = read_metrics(run)
    for concern in _concerns(metrics):
        warn(concern)
    initial = {name: value for name, value in metrics[0].items() if name.startswith(INITIAL)}
    return {**metrics[-1], **initial}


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
            for name, value in line.items():
                if value is not None and name not in _NOT_LOGGED:
                    step = 0 if name.startswith(INITIAL) else line["step"]
                    _, is_eval, score = name.rpartition(EVAL)
                    tag = f"{'eval' if is_eval else 'train'}/{score}"
                    self._writer.add_scalar(tag, value, step)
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
