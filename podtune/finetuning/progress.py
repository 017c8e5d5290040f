"""A run's progress: a bar on a terminal, and occasional plain lines anywhere else."""

import math
import time
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from podtune.console import stderr

_PLAIN_LINES = 10
_LONGEST_SILENCE = 60.0  # Seconds.


class StepProgress:
    def __init__(self, done: int, steps: int) -> None:
        self._done, self._steps = done, steps
        self._bar = Progress(
            TextColumn("Step"),
            MofNCompleteColumn(),
            BarColumn(bar_width=16),
            TextColumn("{task.description}"),
            console=stderr,
            redirect_stdout=False,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("", total=steps, completed=done)
        self._started = self._printed = time.monotonic()

    def __enter__(self) -> "StepProgress":
        if stderr.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if stderr.is_interactive:
            self._bar.stop()

    def show_saving(self) -> None:
        self._bar.update(self._task, description="saving a checkpoint")

    def show(self, step: int, loss: float, tokens_per_second: float) -> None:
        now = time.monotonic()
        elapsed = now - self._started
        if step < self._steps:
            left = elapsed / (step - self._done) * (self._steps - step)
            clock = f"{timedelta(seconds=round(left))} left"
        else:
            clock = f"took {timedelta(seconds=round(elapsed))}"
        status = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  {clock}"
        if stderr.is_interactive:
            self._bar.update(self._task, completed=step, description=status)
        elif (
            step in (self._done + 1, self._steps)
            or step % math.ceil(self._steps / _PLAIN_LINES) == 0
            or now - self._printed > _LONGEST_SILENCE
        ):
            stderr.print(f"Step {step}/{self._steps}  {status}")
            self._printed = now
