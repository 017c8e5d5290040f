"""A cache of folders on disk, which builds each once and evicts the least recently used."""

import fcntl
import json
import os
import shutil
import tempfile
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Callable, Dict, Iterator, Optional, TypeVar

from podtune.atomic import flush
from podtune.console import stderr

T = TypeVar("T")
Manifest = Dict[str, Any]

LIMIT_BYTES = 10 * 2**30
_LEAST_BYTES = 2**21  # A smaller entry counts as this, which also bounds their number.
_MANIFEST = "manifest"  # JSON, but under a name that no folder of data would give.
_BLOCK = 2**16
_PARTIAL = ".partial"
_ENTRIES = "[0-9a-f]" * 32


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def get(
        self, key: str, build: Callable[[Path], Manifest], load: Callable[[Path, Manifest], T]
    ) -> T:
        """Load the entry for a key of 32 hex digits. If it is missing, `build` fills it first."""
        entry = self.folder / key
        # A complete entry needs no lock, and so no folder that can be written to.
        with suppress(OSError):
            if manifest := _manifest(entry):
                return load(entry, manifest)
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._lock(key, wait=True):
            manifest = _manifest(entry) or self._build(entry, build)
            result = load(entry, manifest)
        self._trim(keep=entry)
        return result

    def _build(self, entry: Path, build: Callable[[Path], Manifest]) -> Manifest:
        """Build under a temporary name and then rename, which is safe even without locks."""
        partial = Path(tempfile.mkdtemp(_PARTIAL, f"{entry.name}.", self.folder))
        try:
            manifest = build(partial)
            manifest["files"] = sorted(path.name for path in partial.iterdir())
            manifest["checksum"] = _checksum(partial, manifest)
            (partial / _MANIFEST).write_text(json.dumps(manifest))
            for path in (*partial.iterdir(), partial):
                flush(path)
            if not _manifest(entry):
                shutil.rmtree(entry, ignore_errors=True)
                partial.rename(entry)
            return manifest
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _trim(self, keep: Path) -> None:
        """Evict entries beyond the limit. A run that has mapped their files can still read them."""
        unwanted = list(self.folder.glob(f"{_ENTRIES}.*{_PARTIAL}"))  # Left by killed processes.
        uses = []
        for entry in self.folder.glob(_ENTRIES):
            with suppress(OSError):
                size = sum(path.stat().st_size for path in entry.iterdir())
                uses.append((entry == keep, entry.stat().st_mtime, max(size, _LEAST_BYTES), entry))
        total = 0
        for is_kept, _, size, entry in sorted(uses, reverse=True):
            total += size
            if total > LIMIT_BYTES and not is_kept:
                unwanted.append(entry)
        for folder in unwanted:
            with suppress(OSError), self._lock(folder.name, wait=False) as is_held:
                if is_held:
                    shutil.rmtree(folder)

    @contextmanager
    def _lock(self, key: str, wait: bool) -> Iterator[bool]:
        """Yield whether the lock is held. Keys share a few lock files, which are never removed."""
        with (self.folder / f"{key[:2]}.lock").open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_held = True
            except BlockingIOError:
                is_held = wait
                if wait:
                    stderr.print("Waiting for another process that is tokenising.")
                    fcntl.flock(file, fcntl.LOCK_EX)
            except OSError:  # The file system has no locks.
                is_held = False
            yield is_held


def _manifest(entry: Path) -> Optional[Manifest]:
    """Return an entry's manifest if the entry is intact, and mark it as just used."""
    try:
        manifest = json.loads((entry / _MANIFEST).read_bytes())
        if manifest["checksum"] != _checksum(entry, manifest):
            return None
    except (OSError, ValueError, KeyError, TypeError):
        return None
    with suppress(OSError):
        os.utime(entry)
    return manifest


def _checksum(entry: Path, manifest: Manifest) -> int:
    """Cover the manifest and every byte of the files: a crash can leave zeros at the right size."""
    total = zlib.crc32(json.dumps({**manifest, "checksum": None}).encode())
    for name in manifest["files"]:
        with (entry / name).open("rb") as file:
            while block := file.read(_BLOCK):
                total = zlib.crc32(block, total)
    return total
