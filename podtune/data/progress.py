"""Progress through some files: a bar on a terminal, and occasional plain lines anywhere else."""

import time
from typing import Generator, Sequence

from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from podtune.console import stderr
from podtune.data.files import DataFile
from podtune.data.reading import Reader, Record

_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_BETWEEN_LINES = 15.0


def read_with_progress(reader: Reader, files: Sequence[DataFile]) -> Generator[Record, None, None]:
    total, done = max(sum(file.size for file in files), 1), 0
    columns = ("Tokenising", BarColumn(bar_width=24), TaskProgressColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=stderr, transient=True, redirect_stdout=False)
    task = bar.add_task("", total=total)
    updated = printed = time.monotonic()
    if stderr.is_interactive:
        bar.start()
    try:
        for file in files:
            for record in reader.read(file):
                yield record
                now = time.monotonic()
                if now - updated > _SECONDS_BETWEEN_UPDATES:
                    updated, position = now, done + file.position
                    bar.update(task, completed=position)
                    if not stderr.is_interactive and now - printed > _SECONDS_BETWEEN_LINES:
                        printed = now
                        stderr.print(f"Tokenising  {position / total:.0%}")
            done += file.size
    finally:
        if stderr.is_interactive:
            bar.stop()
