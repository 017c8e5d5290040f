"""Plot the training and validation loss in `loss.png`, legibly for one step or a million."""

import io
import logging
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Iterator, Sequence

import numpy as np

from podtune.atomic import DurableFolder
from podtune.console import warn
from podtune.training.metrics import Line, points, read_metrics, validation_losses

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PLOT = "loss.png"

_SIGNATURE = "podtune"
_TRAINING, _VALIDATION, _SKIPPED = "#1f6fb4", "#d95f02", "#b2182b"
_MOST_MARKERS = 40
_MOST_UNSMOOTHED = 100
_MOST_POINTS = 1000  # About one for each pixel.
_WIDEST_LINEAR_RANGE = 20  # The ratio of the highest loss to the lowest.


def save_plot(run: Path) -> None:
    """Write the plot. A failure only warns, so that it neither ends a run nor hides its error."""
    try:
        if (run / PLOT).exists() and _SIGNATURE.encode() not in (run / PLOT).read_bytes():
            raise FileExistsError("a file of that name is in the way, and podtune did not write it")
        metrics = read_metrics(run)
        if metrics:
            DurableFolder(run).write(PLOT, _as_png(metrics))
    except Exception as error:
        warn(f"Could not write {run / PLOT}: {getattr(error, 'strerror', None) or error}.")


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
def _as_png(metrics: Sequence[Line]) -> bytes:
    import matplotlib.style

    content = io.BytesIO()
    with matplotlib.style.context("default"):  # A user's own may need LaTeX, or absent fonts.
        draw(metrics).savefig(content, format="png", metadata={"Software": _SIGNATURE})
    return content.getvalue()


def draw(metrics: Sequence[Line]) -> "Figure":
    from matplotlib import ticker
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

    losses = [loss for _, loss in training + validation]
    if losses and 0 < min(losses) < max(losses) / _WIDEST_LINEAR_RANGE:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    else:
        axes.ticklabel_format(axis="y", useOffset=False)
    last = metrics[-1]["step"]
    axes.set(xlabel="Step", ylabel="Loss", xlim=(-0.02 * last, 1.02 * last))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(8, steps=[1, 2, 5, 10], integer=True))
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    axes.grid(color="0.9")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    return figure


def _draw_training(axes: "Axes", steps: np.ndarray, losses: np.ndarray) -> None:
    count = len(steps)
    if count <= _MOST_UNSMOOTHED:
        marker = "." if count <= _MOST_MARKERS else ""
        axes.plot(steps, losses, color=_TRAINING, marker=marker, label="Training")
        return
    faint: Dict[str, Any] = {"color": _TRAINING, "alpha": 0.25, "label": "Training"}
    shown = np.linspace(0, count - 1, min(count, _MOST_POINTS)).round().astype(int)
    if count <= _MOST_POINTS:
        axes.plot(steps, losses, linewidth=0.8, **faint)
    else:  # The range of each stretch of steps, so that no spike is lost.
        lows, highs = (extreme.reduceat(losses, shown) for extreme in (np.minimum, np.maximum))
        axes.fill_between(steps[shown], lows, highs, linewidth=0.5, **faint)
    # Centred, so that it does not lag. It narrows towards the start, where the loss falls fastest.
    reaches = np.minimum(count // 50, shown // 2)
    means = [losses[at - reach : at + reach + 1].mean() for at, reach in zip(shown, reaches)]
    axes.plot(steps[shown], means, color=_TRAINING, label="Its running mean")
