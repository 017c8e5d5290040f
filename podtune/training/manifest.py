"""`checkpoint.json`: where a run stands, and the checksums that prove a checkpoint whole."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Optional

from podtune.atomic import digest
from podtune.errors import InputError

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"

_CHUNK_BYTES = 2**22


@dataclass
class State:
    """All that a run remembers besides tensors. Its batches and dropout follow from the step."""

    settings: Dict[str, Any]
    fingerprints: Dict[str, str]
    steps: int  # Where the run is to end.
    step: int = 0
    loss: Optional[float] = None  # Of the last step that was not skipped.
    skipped_steps: int = 0
    streak: int = 0  # Skipped steps in a row.
    counters: Dict[str, Any] = field(default_factory=dict)  # The program's own.


class Checkpoint(NamedTuple):
    folder: Path
    state: State
    files: Dict[str, Dict[str, Any]]
    checksum: str  # Of the manifest, and so of everything.


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


def write_manifest(folder: Path, state: State) -> None:
    """Describes the files that the folder holds now."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "sha256": checksum}
        for path, checksum in zip(paths, _checksums(paths))
    }
    content = {"format_version": FORMAT_VERSION, "state": asdict(state), "files": files}
    (folder / MANIFEST).write_text(json.dumps({**content, "sha256": digest(content)}, indent=1))


def read_manifest(folder: Path) -> Checkpoint:
    """Checks the manifest, but not the files that it lists."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise DamagedError(f"{MANIFEST} is missing") from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedError(f"{MANIFEST} is truncated or altered")
    # Every format version signs itself so. Otherwise one changed digit would pass for a newer one.
    checksum = content.pop("sha256", None)
    if checksum != digest(content):
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, but this podtune reads versions up to "
            f"{FORMAT_VERSION}. Upgrade podtune to resume it."
        )
    return Checkpoint(folder, State(**content["state"]), content["files"], checksum)


def verify(checkpoint: Checkpoint) -> None:
    """Reads every file, after the quick test of their sizes."""
    for name, listed in checkpoint.files.items():
        path = checkpoint.folder / name
        if not path.is_file():
            raise DamagedError(f"{name} is missing")
        if path.stat().st_size != listed["bytes"]:
            raise DamagedError(f"{name} has {path.stat().st_size:,} bytes, not {listed['bytes']:,}")
    found = _checksums([checkpoint.folder / name for name in checkpoint.files])
    for (name, listed), checksum in zip(checkpoint.files.items(), found):
        if checksum != listed["sha256"]:
            raise DamagedError(f"{name} does not match its checksum")


def _checksums(paths: List[Path]) -> List[str]:
    abandoned = threading.Event()  # Or a signal would wait for gigabytes to be read.

    def checksum(path: Path) -> str:
        total = hashlib.sha256()
        with path.open("rb") as file:
            while not abandoned.is_set() and (chunk := file.read(_CHUNK_BYTES)):
                total.update(chunk)
        return total.hexdigest()

    with ThreadPoolExecutor() as pool:
        try:
            return list(pool.map(checksum, paths))
        finally:
            abandoned.set()
