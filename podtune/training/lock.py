"""Keep other runs out of a run's folder."""

import fcntl
import tempfile
from contextlib import suppress
from pathlib import Path

import filelock

from podtune.console import warn
from podtune.errors import InputError


class Lock:
    """The kernel holds the lock, so it ends with the process."""

    def __init__(self, path: Path) -> None:
        self._created = [each for each in (path, *path.parents) if not each.exists()]
        self._lock, folder = filelock.FileLock(path, timeout=0), path.parent
        folder.mkdir(parents=True, exist_ok=True)
        try:
            # Without flock, filelock takes a soft lock, which would outlive a killed run.
            # Its older versions report the folder as taken instead.
            with tempfile.TemporaryFile(dir=folder) as trial:
                fcntl.flock(trial, fcntl.LOCK_EX)
        except OSError as error:
            reason = error.strerror
            warn(f"{folder} cannot be locked ({reason}). Make sure that no other run uses it.")
            path.touch()
            return
        with suppress(filelock.Timeout):
            self._lock.acquire()
        if not (self._lock.is_locked and path.exists()):  # A failing run may just have removed it.
            raise InputError(
                f"Another run is using {folder} now. Wait for it to end, or give another --output."
            )

    def release(self, *, remove_created: bool) -> None:
        if remove_created and self._created:
            with suppress(OSError):
                self._created[0].unlink()
                for folder in self._created[1:]:
                    folder.rmdir()
        self._lock.release()
