"""Plot the losses of a run or of several, legibly for one step or a million."""

import io
import logging
import math
import warnings
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, Mapping, Sequence, Tuple

import numpy as np

from podtune.atomic import DurableFolder
from podtune.console import printable, warn
from podtune.training.metrics import Line, points, read_metrics, validation_losses
from podtune.training.validations import Validations

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOT = "loss.png"

_SIGNATURE = "podtune"
_TRAINING, _VALIDATION, _SKIPPED = "#1f6fb4", "#d95f02", "#b2182b"
_MOST_MARKERS = 40
_MOST_UNSMOOTHED = 100
_MOST_POINTS = 1000  # About one for each pixel.
_LEGEND_CHARACTERS = 120  # In one line.
_DASHES = ("-", "--", ":", "-.")
_WIDEST_LINEAR_RANGE = 20  # The ratio of the highest loss to the lowest.


def save_plot(run: Path) -> None:
    """Write the plot. A failure only warns, so that it neither ends a run nor hides its error."""
    with _warning_of_failure(run / PLOT):
        metrics = read_metrics(run)
        if metrics:
            _require_own(run / PLOT)
            DurableFolder(run).write(PLOT, _as_png(lambda: draw(metrics)))


def save_comparison(path: Path, runs: Mapping[str, Sequence[Line]]) -> bool:
    """Write one plot of several runs, or warn and return False."""
    with _warning_of_failure(path):
        _require_own(path)
        content = _as_png(lambda: draw_comparison(runs))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return True
    return False


@contextmanager
def _warning_of_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(f"Could not write {path}: {getattr(error, 'strerror', None) or error}.")


def _require_own(path: Path) -> None:
    if path.exists() and _SIGNATURE.encode() not in path.read_bytes():
        raise FileExistsError("a file of that name is in the way, and podtune did not write it")


@contextmanager
def _quiet_matplotlib() -> Iterator[None]:
    """Hide its advice on its own cache, which it gives wherever the home cannot be written."""
    log = logging.getLogger("matplotlib")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


@_quiet_matplotlib()
def _as_png(make: Callable[[], "Figure"]) -> bytes:
    import matplotlib.style

    content = io.BytesIO()
    # A user's own style may need LaTeX, or absent fonts.
    with matplotlib.style.context("default"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # A run's name may be in any script.
        make().savefig(content, format="png", metadata={"Software": _SIGNATURE})
    return content.getvalue()


def draw(metrics: Sequence[Line]) -> "Figure":
    from matplotlib.figure import Figure  # Not pyplot, which is global and may look for a display.

    figure = Figure(figsize=(8, 4.5), dpi=120)
    axes = figure.add_axes((0.1, 0.12, 0.86, 0.78))
    training, validation = points(metrics, "loss"), validation_losses(metrics)
    if training:
        _draw_training(axes, *np.array(training).T)
    if validation:
        ends = dict.fromkeys([validation[0], validation[-1]])
        label = f"Validation: {' to '.join(f'{loss:.4g}' for _, loss in ends)}"
        marker = "o" if len(validation) <= _MOST_MARKERS else ""
        axes.plot(*zip(*validation), color=_VALIDATION, marker=marker, label=label, clip_on=False)
    skipped = [line["step"] for line in metrics if line.get("skipped")]
    if skipped:
        label, in_height = f"Skipped: {len(skipped):,}", axes.get_xaxis_transform()
        top = [0.98] * len(skipped)
        axes.plot(skipped, top, "|", color=_SKIPPED, label=label, transform=in_height)

    _scale(axes, [loss for _, loss in training + validation], metrics[-1]["step"])
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    return figure


def draw_comparison(runs: Mapping[str, Sequence[Line]]) -> "Figure":
    """Draw the training losses and, beside them, any validation losses with each best starred."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    panels = {"Training": [_smoothed(points(metrics, "loss")) for metrics in runs.values()]}
    if any(map(validation_losses, runs.values())):
        panels["Validation, with each best step starred"] = [*map(validation_losses, runs.values())]
    columns = max(1, min(len(runs), _LEGEND_CHARACTERS // (max(map(len, runs)) + 8)))
    height = 4.3 + 0.22 * math.ceil(len(runs) / columns)
    figure = Figure(figsize=(11, height), dpi=120, layout="constrained")
    # Ten colours, and then the same again with other dashes.
    styles: List[Dict[str, Any]] = [
        {"color": f"C{n % 10}", "linestyle": _DASHES[n // 10 % len(_DASHES)]}
        for n in range(len(runs))
    ]
    last = max(metrics[-1]["step"] for metrics in runs.values())
    for index, (title, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, title=title)
        for curve, style in zip(curves, styles):
            if curve:
                axes.plot(*zip(*curve), marker="." * (len(curve) <= _MOST_MARKERS), **style)
        _scale(axes, [loss for curve in curves for _, loss in curve], last)
    for metrics, style in zip(runs.values(), styles):
        if best := Validations(metrics).best:
            axes.plot(best["step"], best["eval_loss"], "*", markersize=14, color=style["color"])
    keys = [Line2D([], [], **style) for style in styles]
    # Matplotlib would hide a name that starts with _, and take $ for mathematics.
    names = [" " + printable(name).replace("$", r"\$") for name in runs]
    figure.legend(keys, names, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _smoothed(curve: List[Tuple[int, float]]) -> List[Tuple[int, float]]:
    return curve if len(curve) <= _MOST_UNSMOOTHED else [*zip(*_running_mean(*np.array(curve).T))]


def _scale(axes: "Axes", losses: Sequence[float], last: int) -> None:
    from matplotlib import ticker

    if losses and 0 < min(losses) < max(losses) / _WIDEST_LINEAR_RANGE:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(xlabel="Step", ylabel="Loss", xlim=(-0.02 * last, 1.02 * last))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(8, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)


def _draw_training(axes: "Axes", steps: np.ndarray, losses: np.ndarray) -> None:
    count = len(steps)
    if count <= _MOST_UNSMOOTHED:
        marker = "." if count <= _MOST_MARKERS else ""
        axes.plot(steps, losses, color=_TRAINING, marker=marker, label="Training")
        return
    faint: Dict[str, Any] = {"color": _TRAINING, "alpha": 0.25, "label": "Training"}
    shown = _thinned(count)
    if count <= _MOST_POINTS:
        axes.plot(steps, losses, linewidth=0.8, **faint)
    else:  # The range of each stretch of steps, so that no spike is lost.
        lows, highs = (extreme.reduceat(losses, shown) for extreme in (np.minimum, np.maximum))
        axes.fill_between(steps[shown], lows, highs, linewidth=0.5, **faint)
    axes.plot(*_running_mean(steps, losses), color=_TRAINING, label="Its running mean")


def _thinned(count: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)


def _running_mean(steps: np.ndarray, losses: np.ndarray) -> Tuple[np.ndarray, List[float]]:
    """Centred, so that it does not lag. It narrows towards the start, where losses fall fastest."""
    shown = _thinned(len(steps))
    reaches = np.minimum(len(steps) // 50, shown // 2)
    return steps[shown], [losses[at - by : at + by + 1].mean() for at, by in zip(shown, reaches)]
