"""Show a long job's progress: a bar on a terminal or in a notebook, or else a few plain lines."""

import html
import math
import sys
import time
from datetime import timedelta
from typing import Any, Dict, Optional, Union

import rich.progress
from rich.progress import BarColumn, TextColumn, TimeRemainingColumn

from podtune.console import IN_NOTEBOOK, is_quiet, stderr

_REFRESHES_A_SECOND = 2


class Progress:
    """Without a bar, it prints about `lines` lines, and one after each `longest_silence`.

    A bar that would print no lines vanishes when it ends.
    """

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
        self._label, self._total, self._as_percent = label, total, as_percent
        self._done = self._count = done
        self._lines, self._longest_silence = lines, longest_silence
        self._bar: Union[_TerminalBar, _NotebookBar, None] = None
        self._started = self._printed = time.monotonic()

    def __enter__(self) -> "Progress":
        if not (is_quiet.get() or stderr.quiet):
            if IN_NOTEBOOK:
                self._bar = _NotebookBar(self._total, stays=self._lines > 0)
            elif stderr.is_interactive:
                self._bar = _TerminalBar(self._total, self._lines > 0, self._as_percent)
        self.show_pause("")
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, count: int, status: str = "", is_last: bool = False) -> None:
        """Report that step `count` is done, with an estimate of the time left."""
        elapsed, is_last = time.monotonic() - self._started, is_last or count >= self._total
        if is_last:
            clock = f"took {timedelta(seconds=round(elapsed))}"
        else:
            left = elapsed / (count - self._done) * (self._total - count)
            clock = f"{timedelta(seconds=round(left))} left"
        is_milestone = self._lines > 0 and (
            is_last or count == self._done + 1 or count % math.ceil(self._total / self._lines) == 0
        )
        self.update(count, f"{status}  {clock}".lstrip(), is_milestone)

    def update(self, count: int, status: str = "", is_milestone: bool = False) -> None:
        """Move the bar. Without one, print only at a milestone or after a long silence."""
        self._count = count
        if self._bar:
            self._bar.draw(self._heading(), count, status)
        elif is_milestone or time.monotonic() - self._printed > self._longest_silence:
            stderr.print(f"{self._heading()}  {status}".rstrip())
            self._printed = time.monotonic()

    def show_pause(self, reason: str) -> None:
        """Say why the count has stopped, if there is a bar."""
        if self._bar:
            self._bar.draw(self._heading(), self._count, reason)

    def _heading(self) -> str:
        if self._as_percent:
            return f"{self._label}  {min(1, self._count / (self._total or 1)):.0%}"
        return f"{self._label} {self._count}/{self._total}"


class _TerminalBar:
    def __init__(self, total: int, stays: bool, has_own_clock: bool) -> None:
        self._bar = rich.progress.Progress(
            TextColumn("{task.fields[heading]}"),
            BarColumn(bar_width=16),
            TimeRemainingColumn() if has_own_clock else TextColumn("{task.description}"),
            console=stderr,
            # What a callback prints goes above the bar. Output for a file is left alone.
            redirect_stdout=stays and getattr(sys.stdout, "isatty", bool)(),
            refresh_per_second=_REFRESHES_A_SECOND,
            transient=not stays,
        )
        self._task = self._bar.add_task("", total=total, heading="")

    def draw(self, heading: str, count: int, status: str) -> None:
        self._bar.update(self._task, completed=count, description=status, heading=heading)
        self._bar.start()  # Only the first call does anything.

    def stop(self) -> None:
        self._bar.stop()


class _NotebookBar:
    """One output that is replaced in place. Unlike a widget, it needs no extension to be seen."""

    def __init__(self, total: int, stays: bool) -> None:
        self._total, self._stays = total, stays
        self._output: Optional[Any] = None
        self._content: Dict[str, str] = {}
        # A bar that will vanish appears only if the work takes a while.
        self._sent = -math.inf if stays else time.monotonic()

    def draw(self, heading: str, count: int, status: str) -> None:
        bar = f'<progress value="{count}" max="{self._total}"></progress>'
        self._content = {
            "text/plain": f"{heading}  {status}".rstrip(),
            "text/html": f"<samp>{html.escape(heading)} {bar} {html.escape(status)}</samp>",
        }
        if time.monotonic() - self._sent >= 1 / _REFRESHES_A_SECOND:
            self._send(self._content)

    def stop(self) -> None:
        if self._output:
            self._send(self._content if self._stays else {"text/plain": ""})

    def _send(self, content: Dict[str, str]) -> None:
        if self._output:
            self._output.update(content, raw=True)
        else:
            display = sys.modules["IPython.display"].display  # Every kernel has imported it.
            self._output = display(content, raw=True, display_id=True)
        self._sent = time.monotonic()
