"""Draws podtune's speed against each peer, from the newest result of each row."""

import argparse
import json
import textwrap
from pathlib import Path
from typing import List

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from .report import RESULTS, Record
from .rows import OURS

_HELD, _MISSED = "#2a6fb0", "#e08a2e"
_LONGEST = 5  # One huge ratio would flatten the rest, so its bar is cut.
_TARGET = {"marker": "|", "markersize": 15, "markeredgewidth": 2, "color": "black", "ls": ""}


def draw(records: List[Record]) -> Figure:
    """Each row is a heading, and under it a bar for each comparison."""
    lines = sum(1.3 + len(record["comparisons"]) for record in records)
    figure = Figure(figsize=(9, 1.3 + 0.24 * lines), layout="constrained")
    axes, y, labels = figure.subplots(), 0.0, {}
    for record in records:
        title = textwrap.shorten(record["title"], 90)
        axes.text(0.02, y, title, va="center", weight="bold", size=9, backgroundcolor="white")
        for each in record["comparisons"]:
            y += 1
            speed, target = each["speed"], each["speed_target"]
            least, most = (min(end, _LONGEST) for end in each["range"])
            colour = _MISSED if target and speed < target else _HELD
            axes.barh(y, min(speed, _LONGEST), 0.7, color=colour, zorder=4)
            axes.hlines(y, least, most, "#333333", linewidth=1, zorder=5)
            if target:
                axes.plot(target, y, **_TARGET, zorder=6)
            text = f"{speed:.2f}" + " (cut)" * (speed > _LONGEST)
            is_inside = least > 0.5
            x, ink = (0.04, "white") if is_inside else (most + 0.04, "black")
            axes.text(x, y, text, va="center", size=9, weight="bold", color=ink, zorder=7)
            is_own = each["against"] == OURS
            labels[y] = each["program"].partition(", ")[2] if is_own else each["against"]
        y += 1.3
    axes.axvline(1, color="grey", linewidth=0.8, linestyle="--")
    axes.set_yticks(list(labels), list(labels.values()), size=9)
    axes.set(xlim=(0, _LONGEST + 0.7), ylim=(y - 0.5, -0.8))
    axes.set_xlabel("podtune's speed as a multiple of the other's: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    keys = [Line2D([], [], **_TARGET, label="Target"), Patch(color=_MISSED, label="Below it")]
    figure.legend(handles=keys, loc="outside upper right", ncols=2, frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--output", default="docs/performance.png", help="A PNG or SVG file.")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--tiny", action="store_true", help="Draw the results of --tiny instead.")
    options = parser.parse_args()
    lines = options.results.read_text().splitlines() if options.results.is_file() else []
    newest = {
        record["row"]: record
        for record in map(json.loads, lines)
        if record["comparisons"]
        and (record["device"], record["tiny"]) == (options.device, options.tiny)
    }
    if not newest:
        parser.error(f"{options.results} has no such results. Run `python -m benchmarks` first.")
    draw(list(newest.values())).savefig(options.output, dpi=130)


if __name__ == "__main__":
    main()
