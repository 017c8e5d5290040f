"""Keep a run's checkpoints, each with a manifest of the run's state and its files' checksums."""

import hashlib
import itertools
import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Optional

from podtune.atomic import DurableFolder, digest, flush, link_or_copy
from podtune.console import warn
from podtune.errors import InputError

FORMAT_VERSION = 2
MANIFEST = "checkpoint.json"

_FOLDER_NAME = re.compile("step-([1-9][0-9]*)")
_CHUNK_BYTES = 2**22


@dataclass
class RunState:
    """What a checkpoint stores besides tensors. Batches and dropout masks follow from the step."""

    settings: Dict[str, Any]
    fingerprints: Dict[str, str]
    steps: int  # The step at which the run ends.
    step: int = 0
    loss: Optional[float] = None  # Of the last step that was not skipped.
    skipped_steps: int = 0
    streak: int = 0  # Skipped steps in a row.
    counters: Dict[str, Any] = field(default_factory=dict)  # The program's, and DPO's reference.

    @property
    def token_rule(self) -> int:
        return int(self.fingerprints.get("token_rule", 1))

    @property
    def rounding_rule(self) -> int:
        return int(self.fingerprints.get("rounding_rule", 1))


class Checkpoint(NamedTuple):
    folder: Path
    state: RunState
    files: Dict[str, Dict[str, Any]]
    checksum: str  # Of the manifest, which holds those of the files.


class DamagedError(Exception):
    """A checkpoint is incomplete or altered."""


class CheckpointStore(DurableFolder):
    """A run's `checkpoints/`. It ignores everything but folders named `step-N`."""

    def __init__(self, run: Path) -> None:
        super().__init__(run / "checkpoints")
        self._damaged: List[Path] = []

    def folders(self) -> List[Path]:
        """List the checkpoints, oldest first, without those that were found damaged."""
        named = (path for path in self.path.glob("step-*") if _FOLDER_NAME.fullmatch(path.name))
        return sorted((path for path in named if path not in self._damaged), key=step_of)

    def newest_intact(self) -> Optional[Checkpoint]:
        """Return the newest checkpoint that passes its checksums, and warn of newer ones."""
        for folder in reversed(self.folders()):
            try:
                checkpoint = read_manifest(folder)
                if checkpoint.state.step != step_of(folder):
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
        """Rename the damaged checkpoints. Their weights may be of use, so they are not deleted."""
        for folder in self._damaged:
            names = (f"{folder.name}.damaged{f'-{n}' if n > 1 else ''}" for n in itertools.count(1))
            name = next(name for name in names if not (self.path / name).exists())
            folder.rename(self.path / name)
            warn(f"Renamed {folder} to {name}. Delete it when you have no use for it.")
        self._damaged.clear()

    @contextmanager
    def adding(self, state: RunState) -> Iterator[Path]:
        """Yield a path to make a folder at, which becomes a checkpoint on success."""
        with self.building(f"step-{state.step}") as folder:
            yield folder
            _write_manifest(folder, state)
        flush(self.path.parent)  # The store itself may be new.

    def keep_newest(self, count: int) -> None:
        for folder in self.folders()[: -count or None]:
            self.remove(folder.name)

    def replace_with(self, other: "CheckpointStore") -> None:
        """Take the other store's checkpoints. It keeps them, so a kill can be recovered from."""
        self.keep_newest(0)
        for folder in other.folders():
            with self.building(folder.name) as copy:
                shutil.copytree(folder, copy, copy_function=link_or_copy)


def _write_manifest(folder: Path, state: RunState) -> None:
    """Store the state, and the size and checksum of every file in the folder."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    files = {
        path.relative_to(folder).as_posix(): {"bytes": path.stat().st_size, "sha256": checksum}
        for path, checksum in zip(paths, checksums(paths))
    }
    content = {"format_version": FORMAT_VERSION, "state": asdict(state), "files": files}
    (folder / MANIFEST).write_text(json.dumps({**content, "sha256": digest(content)}, indent=1))


def read_manifest(folder: Path) -> Checkpoint:
    """Read and check the manifest, but not the files that it lists."""
    try:
        content = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise DamagedError(f"{MANIFEST} is missing") from None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise DamagedError(f"{MANIFEST} is truncated or altered")
    # Checked before the version, or one damaged digit would look like a newer format.
    checksum = content.pop("sha256", None)
    if checksum != digest(content):
        raise DamagedError(f"{MANIFEST} does not match its checksum")
    version = content.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {version}, but this podtune reads versions up to "
            f"{FORMAT_VERSION}. Upgrade podtune to resume it."
        )
    return Checkpoint(folder, RunState(**content["state"]), content["files"], checksum)


def verify(checkpoint: Checkpoint) -> None:
    """Raise `DamagedError` unless every file has its recorded size and checksum."""
    for name, listed in checkpoint.files.items():
        path = checkpoint.folder / name
        if not path.is_file():
            raise DamagedError(f"{name} is missing")
        if path.stat().st_size != listed["bytes"]:
            raise DamagedError(f"{name} has {path.stat().st_size:,} bytes, not {listed['bytes']:,}")
    found = checksums([checkpoint.folder / name for name in checkpoint.files])
    for (name, listed), checksum in zip(checkpoint.files.items(), found):
        if checksum != listed["sha256"]:
            raise DamagedError(f"{name} does not match its checksum")


def checksums(paths: List[Path]) -> List[str]:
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


def step_of(folder: Path) -> int:
    return int(folder.name.split("-")[1])
