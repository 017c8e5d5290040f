"""Change a folder so that a kill or a power cut leaves it whole, and checksum what is saved."""

import ctypes
import fcntl
import hashlib
import json
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator, Union

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's.


class DurableFolder:
    """A folder whose entries appear and vanish atomically, by renaming."""

    def __init__(self, path: Path, hidden: str = ".partial") -> None:
        """`hidden` names the subfolder in which entries are built and deleted."""
        self.path = path
        self._hidden = path / hidden
        self._new, self._replaced, self._removed = (
            self._hidden / name for name in ("new", "replaced", "removed")
        )

    def recover(self) -> None:
        """Roll back any change that was interrupted."""
        for old in self._replaced.glob("*"):
            if not os.path.lexists(self.path / old.name):
                old.rename(self.path / old.name)
        shutil.rmtree(self._hidden, ignore_errors=True)

    @contextmanager
    def building(self, name: str, overwrite: bool = True) -> Iterator[Path]:
        """Yield a temporary path for a file or folder, and rename it to `name` on success.

        Without `overwrite`, a folder of that name that is not empty stays, and OSError is raised.
        """
        new, final = self._new / name, self.path / name
        try:
            self._new.mkdir(parents=True, exist_ok=True)
            yield new
            for path in (*new.rglob("*"), new):
                flush(path)
            if not (overwrite and final.is_dir()):
                new.replace(final)
            elif not _exchange(new, final):  # A rename cannot replace a folder.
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


def _exchange(one: Path, other: Path) -> bool:
    """Swap two names in one step, if the system can: Linux does, on most local file systems."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = (_AT_FDCWD, os.fsencode(one), _AT_FDCWD, os.fsencode(other), _RENAME_EXCHANGE)
    return rename is not None and rename(*arguments) == 0


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync stops at the drive's own cache.
            with suppress(OSError):  # Not every file system has it.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def link_or_copy(source: Union[str, Path], target: Union[str, Path]) -> None:
    """Give a file a second name, which takes no space where the file system has hard links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def digest(content: Any) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
