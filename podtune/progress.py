"""Show a long job's progress: a bar on a terminal, and occasional plain lines anywhere else."""

import math
import time
from datetime import timedelta

import rich.progress
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn

from podtune.console import stderr


class Progress:
    """Without a terminal, it prints about `lines` lines, and one after each `longest_silence`."""

    def __init__(
        self,
        label: str,
        total: int,
        *,
        done: int = 0,
        lines: int = 0,
        longest_silence: float = 60.0,  # Seconds.
        as_percent: bool = False,
    ) -> None:
        self._total, self._done = total, done
        self._lines, self._longest_silence = lines, longest_silence
        count = " {task.percentage:.0f}%" if as_percent else "{task.completed}/{task.total}"
        self._heading = f"{label} {count}"
        self._bar = rich.progress.Progress(
            TextColumn(self._heading),
            BarColumn(bar_width=16),
            TimeRemainingColumn() if as_percent else TextColumn("{task.description}"),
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

    def show(self, count: int, status: str = "") -> None:
        """Report that step `count` is done, with an estimate of the time left."""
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
        self.update(count, f"{status}  {clock}".lstrip(), is_milestone)

    def update(self, count: int, status: str = "", is_milestone: bool = False) -> None:
        """Move the bar. Without a terminal, print only at a milestone or after a long silence."""
        is_due = is_milestone or time.monotonic() - self._printed > self._longest_silence
        if stderr.is_interactive or is_due:
            self._bar.update(self._task, completed=count, description=status)
        if is_due and not stderr.is_interactive:
            stderr.print(f"{self._heading.format(task=self._bar.tasks[0])}  {status}".rstrip())
            self._printed = time.monotonic()

    def show_pause(self, reason: str) -> None:
        """Say why the count has stopped, on a terminal."""
        self._bar.update(self._task, description=reason)
