"""A run's `model/` and `adapter/`. Each is replaced whole, but keeps a user's added files."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Dict, Iterator, List

from podtune.atomic import DurableFolder
from podtune.errors import RunError
from podtune.training.manifest import Checkpoint

MODEL, ADAPTER = "model", "adapter"
_RECEIPT = ".podtune-export"  # Which checkpoint the folder came from, and which files are ours.


def is_exported(folder: Path, checkpoint: Checkpoint, precision: str) -> bool:
    receipt = _read_receipt(folder)
    return receipt.get("from") == [checkpoint.checksum, precision] and all(
        (folder / name).exists() for name in receipt["files"]
    )


@contextmanager
def exporting(folder: Path, checkpoint: Checkpoint, precision: str) -> Iterator[Path]:
    """Yields a path to make the new folder at."""
    with DurableFolder(folder.parent).building(folder.name) as new:
        yield new
        receipt = {"from": [checkpoint.checksum, precision], "files": sorted(os.listdir(new))}
        (new / _RECEIPT).write_text(json.dumps(receipt) + "\n")
        _copy_added_files(folder, new)


def withdraw(folder: Path) -> None:
    """Removes what podtune exported there."""
    if not (folder / _RECEIPT).exists():
        return
    if _added_files(folder):
        with DurableFolder(folder.parent).building(folder.name) as new:
            new.mkdir()
            _copy_added_files(folder, new)
    else:
        DurableFolder(folder.parent).remove(folder.name)


def _added_files(folder: Path) -> List[Path]:
    ours = {_RECEIPT, *_read_receipt(folder).get("files", [])}
    return [path for path in folder.glob("*") if path.name not in ours]


def _copy_added_files(old: Path, new: Path) -> None:
    for added in _added_files(old):
        if (new / added.name).exists():
            raise RunError(f"{added} is in the way, and podtune did not write it")
        if added.is_dir() and not added.is_symlink():
            shutil.copytree(added, new / added.name, symlinks=True)
        else:
            shutil.copy2(added, new, follow_symlinks=False)


def _read_receipt(folder: Path) -> Dict[str, Any]:
    try:
        return dict(json.loads((folder / _RECEIPT).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
