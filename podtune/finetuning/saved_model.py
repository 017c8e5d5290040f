"""A run's `model/`, which is replaced whole, but keeps any files that the user added to it."""

import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Dict, Iterator

from podtune.checkpoints.durable import DurableFolder
from podtune.checkpoints.manifest import Checkpoint
from podtune.errors import RunError

MODEL = "model"
_RECEIPT = ".podtune-export"  # Which checkpoint the model came from, and which files are ours.


def is_exported(run: Path, checkpoint: Checkpoint, precision: str) -> bool:
    receipt = _read_receipt(run / MODEL)
    return receipt.get("from") == [checkpoint.checksum, precision] and all(
        (run / MODEL / name).exists() for name in receipt["files"]
    )


@contextmanager
def exporting(run: Path, checkpoint: Checkpoint, precision: str) -> Iterator[Path]:
    """Yields a path to make the new model's folder at."""
    old = run / MODEL
    with DurableFolder(run).building(MODEL) as new:
        yield new
        receipt = {"from": [checkpoint.checksum, precision], "files": sorted(os.listdir(new))}
        (new / _RECEIPT).write_text(json.dumps(receipt) + "\n")
        ours = {_RECEIPT, *_read_receipt(old).get("files", [])}
        for added in (path for path in old.glob("*") if path.name not in ours):
            if (new / added.name).exists():
                raise RunError(f"{added} is in the way, and podtune did not write it")
            if added.is_dir() and not added.is_symlink():
                shutil.copytree(added, new / added.name, symlinks=True)
            else:
                shutil.copy2(added, new, follow_symlinks=False)


def _read_receipt(model: Path) -> Dict[str, Any]:
    try:
        return dict(json.loads((model / _RECEIPT).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
