"""Keeps two runs out of one folder. The kernel holds the lock, so it ends with the process."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from podtune.console import warn
from podtune.errors import InputError


class Lock:
    """Makes the file, and the folders above it, and locks it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._created = [each for each in (path, *path.parents) if not each.exists()]
        while True:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("ab")  # On NFS, only a file that is open for writing locks.
            self._acquire()
            # A run that failed may have removed the file between our opening and locking it.
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(self._file.fileno()), path.stat()):
                    return
            self._file.close()

    def _acquire(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise InputError(
                f"Another run is using {self._path.parent} now. "
                "Wait for it to end, or give another --output."
            ) from None
        except OSError as error:
            warn(
                f"{self._path.parent} cannot be locked ({error.strerror}). "
                "Make sure that no other run uses it."
            )

    def release(self, *, leave_no_trace: bool) -> None:
        if leave_no_trace and self._created:
            with suppress(OSError):
                self._path.unlink()
                for folder in self._created[1:]:
                    folder.rmdir()
        self._file.close()
