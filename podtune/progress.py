"""The progress of a long job: a bar on a terminal, and occasional plain lines anywhere else."""

import math
import time
from datetime import timedelta

import rich.progress
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn

from podtune.console import stderr

_LONGEST_SILENCE = 60.0  # Seconds.


class Progress:
    def __init__(self, noun: str, total: int, *, done: int = 0, lines: int = 0) -> None:
        """Without a terminal, there are about so many `lines`, or more to break a long silence."""
        self._noun, self._total, self._done, self._lines = noun, total, done, lines
        self._bar = rich.progress.Progress(
            TextColumn(noun),
            MofNCompleteColumn(),
            BarColumn(bar_width=16),
            TextColumn("{task.description}"),
            console=stderr,
            redirect_stdout=False,
            refresh_per_second=2,
            transient=not lines,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._started = self._printed = time.monotonic()

    def __enter__(self) -> "Progress":
        if stderr.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if stderr.is_interactive:
            self._bar.stop()

    def show_pause(self, reason: str) -> None:
        """Only on a terminal, since the reader of a pipe may have gone."""
        self._bar.update(self._task, description=reason)

    def show_detour(self, count: int, status: str) -> None:
        """Other work, which may take long, before the count goes on."""
        self._show(count, status, is_milestone=False)

    def show(self, count: int, status: str = "") -> None:
        elapsed = time.monotonic() - self._started
        if count < self._total:
            left = elapsed / (count - self._done) * (self._total - count)
            clock = f"{timedelta(seconds=round(left))} left"
        else:
            clock = f"took {timedelta(seconds=round(elapsed))}"
        is_milestone = self._lines > 0 and (
            count in (self._done + 1, self._total)
            or count % math.ceil(self._total / self._lines) == 0
        )
        self._show(count, f"{status}  {clock}".lstrip(), is_milestone)

    def _show(self, count: int, status: str, is_milestone: bool) -> None:
        if stderr.is_interactive:
            self._bar.update(self._task, completed=count, description=status)
        elif is_milestone or time.monotonic() - self._printed > _LONGEST_SILENCE:
            stderr.print(f"{self._noun} {count}/{self._total}  {status}")
            self._printed = time.monotonic()
