"""Set runs side by side, from their folders alone. Nothing here imports PyTorch."""

import os
import statistics
from contextlib import suppress
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, NamedTuple, Optional, Sequence

from rich.cells import cell_len

from podtune.console import printable
from podtune.errors import InputError
from podtune.training.best import BEST, held_step
from podtune.training.checkpoints import Checkpoint, CheckpointStore, DamagedError, read_manifest
from podtune.training.metrics import EVAL, INITIAL, METRICS, STOPPED, Line, points, read_metrics
from podtune.training.receipts import origin_of
from podtune.training.run_folder import MODEL, SETTINGS
from podtune.training.validations import Validations
from podtune.training.wording import as_text, figure, is_telling, label

_NOT_SCORES = ("step", "grad_norm", "learning_rate", "tokens", "tokens_per_second", "skipped")
_INCIDENTAL = ("output", "scratch_dir", "quiet", "tensorboard", "resume", "overwrite", "dry_run")
_PATHS = ("data", "eval_data", "model", "tokenizer", "base_model", "chat_template", "word_vectors")
#: What the validation examples follow from, besides the files. It counts only without a checkpoint.
_TOKENISING = (
    *("model", "tokenizer", "chat_template", "prompt_format", "completion_format"),
    *("skip_rows", "text_split", "append_eos"),
)
_ABSENT = "-"


class StoredRun(NamedTuple):
    name: str  # Its folder, as the user gave it.
    settings: Dict[str, Any]
    metrics: List[Line]
    checkpoint: Optional[Checkpoint]  # The newest. Only its manifest has been read.

    @property
    def is_finished(self) -> bool:
        """Whether `model/` is of the last step. A run may since have been made longer."""
        origin, newest = origin_of(Path(self.name, MODEL)), self.checkpoint
        if newest is None or not origin:  # Checkpoints are large, so users delete them.
            return Path(self.name, MODEL).is_dir()
        return origin[0] == newest.checksum and newest.state.step == self.steps

    @property
    def steps(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    def checksum(self, flag: str) -> Optional[str]:
        """Return that of the tokens which the run took as `data` or `eval_data`, if it is known."""
        return self.checkpoint.state.fingerprints.get(flag) if self.checkpoint else None


def require_run(name: str) -> Path:
    """Return the file that holds the run's settings, or raise if this is no run's folder."""
    folder = Path(name)
    missing = [file for file in (SETTINGS, METRICS) if not os.path.isfile(folder / file)]
    if not missing:
        return folder / SETTINGS
    advice = "Give a folder that was the --output of `podtune finetune`."
    if not os.path.exists(folder):
        raise InputError(f"{name} does not exist. {advice}")
    near = [*list(folder.parents)[:2], *sorted(p.parent for p in folder.glob(f"*/{SETTINGS}"))]
    runs = [str(path) for path in near if os.path.isfile(path / METRICS)]
    runs = [run for run in runs if os.path.isfile(Path(run, SETTINGS))]
    if runs:
        advice = f"Did you mean {' '.join(runs[:3])}{' ...' * (len(runs) > 3)}?"
    raise InputError(f"{name} is not a run's folder, since it has no {missing[0]}. {advice}")


def read_run(name: str, settings: Mapping[str, Any]) -> StoredRun:
    """Read a run, which may be going on meanwhile."""
    try:
        metrics = read_metrics(Path(name))
        is_valid = all(map(_is_line, metrics))
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError(
            f"{Path(name, METRICS)} is not as podtune wrote it, with a JSON object of numbers for "
            "each step. Each of the run's checkpoints has a copy."
        )
    for folder in reversed(CheckpointStore(Path(name)).folders()):
        with suppress(DamagedError, InputError, OSError):
            return StoredRun(name, dict(settings), metrics, read_manifest(folder))
    return StoredRun(name, dict(settings), metrics, None)


def _is_line(line: Any) -> bool:
    return (
        isinstance(line, dict)
        and isinstance(line.get("step"), int)
        and all(value is None or isinstance(value, (int, float)) for value in line.values())
    )


def summarise(runs: Sequence[StoredRun]) -> List[Dict[str, Any]]:
    """Return each run's figures, and its values of the settings that differ."""
    # Data goes by its content, since records from Python have a file in each run's folder.
    sums = {flag: {run.checksum(flag) for run in runs} for flag in ("data", "eval_data")}
    same = [flag for flag, found in sums.items() if len(found) == 1 and None not in found]
    names = [name for name in runs[0].settings if name not in (*_INCIDENTAL, *same)]
    differing = [n for n in names if any(run.settings[n] != runs[0].settings[n] for run in runs)]
    return [{**_figures(run), "settings": {n: run.settings[n] for n in differing}} for run in runs]


def _figures(run: StoredRun) -> Dict[str, Any]:
    best = Validations(run.metrics).best
    is_kept = best is not None and held_step(Path(run.name, BEST)) == best["step"]
    last: Line = {}
    for line in run.metrics:  # An unfinished run's last step may not have been validated.
        last.update(line)
    speeds = [speed for _, speed in points(run.metrics, "tokens_per_second")]
    return {
        "run": run.name,
        "finished": run.is_finished,
        "steps": run.steps,
        "data_checksum": run.checksum("data"),
        "best_step": best and best["step"],
        "best_folder": str(Path(run.name, BEST)) if is_kept else None,
        "best": {name: value for name, value in (best or {}).items() if name.startswith(EVAL)},
        "last": {name: value for name, value in last.items() if _is_score(name)},
        "tokens_per_second": statistics.median(speeds) if speeds else None,
    }


def _is_score(name: str) -> bool:
    return not (name in _NOT_SCORES or name == STOPPED or name.startswith(INITIAL))


def find_winner(runs: Sequence[StoredRun]) -> Optional[str]:
    """Return the run with the lowest validation loss, if several have losses that compare."""
    bests = {run.name: best for run in runs if (best := Validations(run.metrics).best)}
    if len(bests) < 2 or why_incomparable(runs):
        return None
    return min(bests, key=lambda name: bests[name]["eval_loss"])


def why_incomparable(runs: Sequence[StoredRun]) -> Optional[str]:
    validated = [run for run in runs if Validations(run.metrics).best]
    for other in validated[1:]:
        first, reason = validated[0], None
        if not _share_validation(first, other):
            reason = "were validated on different examples or tokens"
        elif not _share_dpo_scale(first, other):
            reason = "differ in --dpo_beta, or in the model that is DPO's reference"
        if reason:
            return (
                f"{first.name} and {other.name} {reason}, so their losses do not say which is "
                "better. Measure both on the same data with `podtune evaluate`."
            )
    return None


def _share_validation(one: StoredRun, other: StoredRun) -> bool:
    sums = {run.checksum("eval_data") for run in (one, other)}
    if None not in sums:
        return len(sums) == 1
    held_out = ("data", "eval_fraction", "seed", "max_examples")
    names = (*_TOKENISING, "eval_data", *held_out * bool(one.settings["eval_fraction"]))
    return all(one.settings[name] == other.settings[name] for name in names)


def _share_dpo_scale(one: StoredRun, other: StoredRun) -> bool:
    """Return whether their losses, if they are DPO's, are relative to the same things."""
    if not any("margin" in run.metrics[0] for run in (one, other)):
        return True
    sums = {run.checksum("reference") for run in (one, other)}
    names = ("dpo_beta", "quantize", *("model", "revision") * (None in sums))
    is_same = all(one.settings[name] == other.settings[name] for name in names)
    return is_same and (None in sums or len(sums) == 1)


def table(summaries: Sequence[Mapping[str, Any]]) -> str:
    """Give each run a column, or a row if that makes a narrower table."""
    cells = [[printable(cell) for cell in row] for row in _rows(summaries)]
    layouts = (_aligned(cells), _aligned(list(zip(*cells))))
    return "\n".join(min(layouts, key=lambda lines: max(map(cell_len, lines))))


def _rows(runs: Sequence[Mapping[str, Any]]) -> Iterator[List[str]]:
    yield ["Run", *(run["run"] for run in runs)]
    for name in runs[0]["settings"]:
        yield [f"--{name}", *(_setting(name, run["settings"][name]) for run in runs)]
    sums = [run["data_checksum"] for run in runs]
    if len(set(sums) - {None}) > 1 and "data" not in runs[0]["settings"]:  # As after an edit.
        yield ["Data checksum", *(each[:8] if each else _ABSENT for each in sums)]
    yield ["Steps", *(f"{run['steps']:,}{', unfinished' * (not run['finished'])}" for run in runs)]
    if any(run["best_step"] for run in runs):
        yield ["Best step", *(f"{r['best_step']:,}" if r["best_step"] else _ABSENT for r in runs)]
    for when in ("best", "last"):
        names = dict.fromkeys(name for run in runs for name in run[when])
        for name in sorted(names, key=lambda name: not name.startswith(EVAL)):
            if is_telling(name, [run[when].get(name) for run in runs]):
                title = label(name if name.startswith(EVAL) else f"train_{name}")
                values = (figure(name, r[when][name]) if name in r[when] else _ABSENT for r in runs)
                yield [f"{when.capitalize()} {title}", *values]
    speeds = (run["tokens_per_second"] for run in runs)
    yield ["Tokens/s", *(_ABSENT if speed is None else f"{speed:,.0f}" for speed in speeds)]


def _setting(name: str, value: Any) -> str:
    if value in (None, ()):
        return _ABSENT
    if name in _PATHS and isinstance(value, tuple):
        return ",".join(_setting(name, path) for path in value)
    text = as_text(value)
    if name in _PATHS and os.path.isabs(text):
        text = min(text, os.path.relpath(text), key=len)
    return text if text == text.strip() and text.isprintable() else repr(text)


def _aligned(rows: Sequence[Sequence[str]]) -> List[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows)]
    return [
        "  ".join(
            cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths)
        ).rstrip()
        for row in rows
    ]
