"""A run's TensorBoard log. A resume writes it anew from the metrics, so no step appears twice."""

import shutil
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Iterator, List, Sequence, Tuple

from podtune.errors import InputError
from podtune.training.metrics import Line

_FOLDER = "tensorboard"
_NAME = "events.out.tfevents.{}.podtune"
_TAGS = {
    "loss": "train/loss",
    "grad_norm": "train/grad_norm",
    "learning_rate": "train/learning_rate",
    "tokens_per_second": "train/tokens_per_second",
    "eval_loss": "eval/loss",
    "eval_exact_match": "eval/exact_match",
}


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError(
            "--tensorboard needs the tensorboard package. Run `pip install tensorboard`, "
            "or leave the flag out: every run writes metrics.jsonl and loss.png."
        )


class EventLog:
    """Takes the place of the run's earlier log. The file is only open while it is written."""

    def __init__(self, run: Path) -> None:
        # A TensorBoard that is already watching notices only a file with a later name.
        self._path = run / _FOLDER / _NAME.format(f"{time.time():.6f}")
        _remove(run)

    def add(self, lines: Sequence[Line]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore

        if not lines:
            return
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            records, now = RecordWriter(file), time.time()
            if file.tell() == 0:
                header = Event(wall_time=now, file_version="brain.Event:2")
                records.write(header.SerializeToString())
            for step, scalars in _scalars(lines):
                event = Event(wall_time=now, step=step)
                for tag, value in scalars:
                    event.summary.value.add(tag=tag, simple_value=value)
                records.write(event.SerializeToString())


def _scalars(lines: Sequence[Line]) -> Iterator[Tuple[int, List[Tuple[str, float]]]]:
    """The validation before the first step belongs to step 0."""
    for line in lines:
        for step, prefix in ((0, "initial_"), (line["step"], "")):
            values = ((tag, line.get(prefix + name)) for name, tag in _TAGS.items())
            scalars = [(tag, value) for tag, value in values if value is not None]
            if scalars:
                yield step, scalars


def replace_log(run: Path, replacement: Path) -> None:
    """Gives a run the log of another, or none if that has none."""
    _remove(run)
    for path in _files(replacement):
        (run / _FOLDER).mkdir(exist_ok=True)
        shutil.copy(path, run / _FOLDER)


def _remove(run: Path) -> None:
    for path in _files(run):
        path.unlink()
        with suppress(OSError):  # The user may keep other logs there.
            path.parent.rmdir()


def _files(run: Path) -> List[Path]:
    return list((run / _FOLDER).glob(_NAME.format("*")))
