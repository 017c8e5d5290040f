"""Changes to a folder that survive a kill or a power cut at any moment."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator


class DurableFolder:
    """Entries are built and taken apart out of sight, so that no name points at half of one."""

    def __init__(self, path: Path, hidden: str = ".partial") -> None:
        """`hidden` names the entry in which that happens."""
        self.path = path
        self._hidden = path / hidden
        self._new, self._replaced, self._removed = (
            self._hidden / name for name in ("new", "replaced", "removed")
        )

    def recover(self) -> None:
        """Undoes whatever change was cut short."""
        for old in self._replaced.glob("*"):
            if not os.path.lexists(self.path / old.name):
                old.rename(self.path / old.name)
        shutil.rmtree(self._hidden, ignore_errors=True)

    @contextmanager
    def building(self, name: str, overwrite: bool = True) -> Iterator[Path]:
        """Yields a path to make a file or folder at, which takes the name if all goes well.

        Without `overwrite`, a folder of that name that is not empty stays, and OSError is raised.
        """
        new, final = self._new / name, self.path / name
        try:
            self._new.mkdir(parents=True, exist_ok=True)
            yield new
            for path in (*new.rglob("*"), new):
                flush(path)
            if overwrite and final.is_dir():  # A rename cannot replace a folder.
                self._replaced.mkdir(exist_ok=True)
                final.rename(self._replaced / name)
            new.replace(final)
            flush(self.path)
        finally:
            self.recover()

    def write(self, name: str, content: bytes) -> None:
        with self.building(name) as path:
            path.write_bytes(content)

    def remove(self, name: str) -> None:
        if os.path.lexists(self.path / name):
            self._removed.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(self._removed / name)
            flush(self.path)
            self.recover()


def flush(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
