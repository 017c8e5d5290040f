"""The folder of a run's checkpoints."""

import itertools
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator, List, Optional

from podtune.atomic import DurableFolder, flush
from podtune.console import warn
from podtune.training.manifest import (
    Checkpoint,
    DamagedError,
    State,
    read_manifest,
    verify,
    write_manifest,
)

_NAME = re.compile("step-([1-9][0-9]*)")


class Store(DurableFolder):
    """Only folders named `step-N` are its business."""

    def __init__(self, run: Path) -> None:
        super().__init__(run / "checkpoints")
        self._damaged: List[Path] = []

    def folders(self) -> List[Path]:
        """Oldest first, without those that were found damaged."""
        named = (path for path in self.path.glob("step-*") if _NAME.fullmatch(path.name))
        return sorted((path for path in named if path not in self._damaged), key=_step)

    def newest_whole(self) -> Optional[Checkpoint]:
        """Names each damaged one on the way, but changes nothing."""
        for folder in reversed(self.folders()):
            try:
                checkpoint = read_manifest(folder)
                if checkpoint.state.step != _step(folder):
                    raise DamagedError(f"it holds step {checkpoint.state.step}")
                verify(checkpoint)
                return checkpoint
            except PermissionError:
                raise  # Not the checkpoint's fault.
            except (DamagedError, OSError) as error:
                warn(f"{folder} is damaged, and cannot be resumed: {error}.")
                self._damaged.append(folder)
        return None

    def set_damaged_aside(self) -> None:
        """They are kept, since their weights may be of use, or a copy may yet mend them."""
        for folder in self._damaged:
            names = (f"{folder.name}.damaged{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
            name = next(name for name in names if not (self.path / name).exists())
            folder.rename(self.path / name)
            warn(f"Renamed {folder} to {name}. Delete it when you have no use for it.")
        self._damaged.clear()

    @contextmanager
    def adding(self, state: State) -> Iterator[Path]:
        """Yields a path to make a folder at, which becomes a checkpoint if all goes well."""
        with self.building(f"step-{state.step}") as folder:
            yield folder
            write_manifest(folder, state)
        flush(self.path.parent)  # The store itself may be new.

    def keep_newest(self, count: int) -> None:
        for folder in self.folders()[: -count or None]:
            self.remove(folder.name)

    def replace_with(self, other: "Store") -> None:
        """The other store stays whole, so that after a kill this can simply be done again."""
        self.keep_newest(0)
        for folder in other.folders():
            with self.building(folder.name) as copy:
                shutil.copytree(folder, copy, copy_function=_link_or_copy)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _step(folder: Path) -> int:
    return int(folder.name.split("-")[1])
