"""Keep `best/` in step with a run's metrics, across kills and resumes.

It may be written between checkpoints, and so displace the step that is still the best of an earlier
checkpoint. That one waits in `checkpoints/best-N` for as long as the checkpoint stays.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import List, Optional, Set

from podtune.console import warn
from podtune.errors import InputError
from podtune.training.checkpoints import CheckpointStore, step_of
from podtune.training.metrics import read_metrics
from podtune.training.receipts import copy_export, damaged_file, origin_of, remove_export
from podtune.training.validations import Validations

BEST = "best"

_DISPLACED = re.compile(f"{BEST}-[0-9]+")


def best_origin(step: int) -> List[str]:
    return [BEST, str(step)]


def held_step(folder: Path) -> Optional[int]:
    """Return the step whose weights the folder holds, if podtune wrote it as a run's best."""
    origin = origin_of(folder)
    return int(origin[1]) if origin[:1] == [BEST] else None


class BestStore:
    """The `best/` of the run that has these checkpoints."""

    def __init__(self, checkpoints: CheckpointStore) -> None:
        self._checkpoints = checkpoints
        self.path = checkpoints.path.parent / BEST
        self._is_damaged = False

    @property
    def step(self) -> Optional[int]:
        return None if self._is_damaged else held_step(self.path)

    def refuse_foreign(self) -> None:
        """Raise now, and not at the first validation, if the user has taken the name."""
        is_model = held_step(self.path) is None and any(self.path.glob("*config.json"))
        if is_model or self.path.is_symlink() or self.path.is_file():
            raise InputError(
                f"{self.path} is in the way, and podtune did not write it there. Rename it, or "
                "add --keep_best false."
            )

    def check(self) -> None:
        """Read the files, and stop counting on them if they are damaged."""
        file = self.step and damaged_file(self.path)
        if file:
            warn(f"{file} is missing or damaged.")
            self._is_damaged = True

    def roll_back(self, step: int, best_step: Optional[int]) -> None:
        """Undo what was written after `step`, at which the best was `best_step`."""
        displaced = self._checkpoints.path / f"{BEST}-{best_step}"
        if self.step != best_step and held_step(displaced) and not damaged_file(displaced):
            copy_export(displaced, self.path)
            self._is_damaged = False
        elif (held_step(self.path) or 0) > step:
            remove_export(self.path)
        self.prune()

    def set_aside(self) -> None:
        """Call this before `best/` is replaced."""
        if self.step in self._needed():
            copy_export(self.path, self._checkpoints.path / f"{BEST}-{self.step}")
        self._is_damaged = False

    def prune(self) -> None:
        """Remove the displaced ones that no resume can need."""
        displaced = self._displaced()
        needed = self._needed() - {self.step} if displaced else set()
        for folder in displaced:
            if step_of(folder) not in needed:
                self._checkpoints.remove(folder.name)

    def replace_with(self, other: "BestStore") -> None:
        """Take another run's. That keeps them, so a kill can be recovered from."""
        for folder in self._displaced():
            self._checkpoints.remove(folder.name)
        for folder in other._displaced():
            copy_export(folder, self._checkpoints.path / folder.name)
        if other.step:
            copy_export(other.path, self.path)
        elif held_step(self.path):
            remove_export(self.path)

    def _displaced(self) -> List[Path]:
        named = self._checkpoints.path.glob(f"{BEST}-*")
        return [path for path in named if _DISPLACED.fullmatch(path.name) and held_step(path)]

    def _needed(self) -> Set[Optional[int]]:
        """Return each checkpoint's best step, unless that is its own, whose weights it has."""
        needed: Set[Optional[int]] = set()
        for folder in self._checkpoints.folders():
            with suppress(OSError, ValueError):  # A damaged one cannot be resumed.
                needed |= {Validations(read_metrics(folder)).best_step} - {None, step_of(folder)}
        return needed
