"""The receipt in an exported folder: what it was made from, and which files podtune wrote."""

import filecmp
import json
import os
import shutil
from pathlib import Path
from typing import Any, Dict, List, Optional

from safetensors import SafetensorError, safe_open

from podtune.atomic import DurableFolder, link_or_copy
from podtune.console import warn
from podtune.errors import RunError
from podtune.training.checkpoints import checksums

CARD = "README.md"  # Once edited, it is the user's file.

_RECEIPT = ".podtune-export"


def write_receipt(folder: Path, origin: List[str]) -> None:
    names = sorted(os.listdir(folder))
    # Users edit the configs, so those need only remain JSON.
    summed = [name for name in names if not name.endswith(".json") and (folder / name).is_file()]
    sums = dict(zip(summed, checksums([folder / name for name in summed])))
    receipt = {"from": origin, "files": names, "sha256": sums}
    (folder / _RECEIPT).write_text(json.dumps(receipt) + "\n")


def origin_of(folder: Path) -> List[str]:
    return _read_receipt(folder).get("from", [])


def is_exported(folder: Path, origin: List[str]) -> bool:
    """Return whether the folder was made from `origin` and is whole. Warn if it is damaged."""
    if origin_of(folder) != origin:
        return False
    file = damaged_file(folder)
    if file:
        warn(f"{file} is missing or damaged, so {folder.name}/ must be written again.")
    return file is None


def damaged_file(folder: Path) -> Optional[Path]:
    receipt = _read_receipt(folder)
    sums, names = receipt.get("sha256", {}), (name for name in receipt["files"] if name != CARD)
    return next((folder / n for n in names if not _is_whole(folder / n, sums.get(n))), None)


def _is_whole(path: Path, checksum: Optional[str]) -> bool:
    try:
        if checksum:
            return checksums([path]) == [checksum]
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":  # The first receipts had no checksums.
            safe_open(str(path), "np")
    except (OSError, ValueError, SafetensorError):
        return False
    return path.exists()


def remove_export(folder: Path) -> None:
    """Remove what podtune wrote there, and keep any files that the user added."""
    if not (folder / _RECEIPT).exists():
        return
    if _added_files(folder):
        with DurableFolder(folder.parent).building(folder.name) as new:
            new.mkdir()
            copy_added_files(folder, new)
    else:
        DurableFolder(folder.parent).remove(folder.name)


def copy_export(source: Path, target: Path) -> None:
    """Replace `target` with what podtune wrote in `source`. Files that the user added stay."""
    with DurableFolder(target.parent).building(target.name) as new:
        new.mkdir()
        for path in set(source.iterdir()) - set(_added_files(source)):
            copy = link_or_copy if path.suffix == ".safetensors" else shutil.copyfile
            copy(path, new / path.name)  # The others may be edited in place.
        copy_added_files(target, new)


def copy_added_files(old: Path, new: Path) -> None:
    """Copy the user's own files from a result to its replacement."""
    is_receipt_damaged = (old / _RECEIPT).exists() and not _read_receipt(old)
    for added in _added_files(old):
        if added.name == CARD and (new / CARD).exists() and not is_receipt_damaged:
            _keep_own_card(added, new / CARD)
        elif (new / added.name).exists():
            if not (is_receipt_damaged or filecmp.cmp(added, new / added.name, shallow=False)):
                raise RunError(f"{added} is in the way, and podtune did not write it")
        elif added.is_dir() and not added.is_symlink():
            shutil.copytree(added, new / added.name, symlinks=True)
        else:
            shutil.copy2(added, new, follow_symlinks=False)


def _keep_own_card(own: Path, ours: Path) -> None:
    if not filecmp.cmp(own, ours, shallow=False):
        shutil.copy2(own, ours)
        warn(f"{own} is not as podtune wrote it, so it stays. See that it fits the new weights.")


def _added_files(folder: Path) -> List[Path]:
    receipt = _read_receipt(folder)
    ours = {_RECEIPT, *receipt.get("files", [])}
    if CARD in ours and not _is_whole(folder / CARD, receipt.get("sha256", {}).get(CARD)):
        ours.remove(CARD)
    return [path for path in folder.glob("*") if path.name not in ours]


def _read_receipt(folder: Path) -> Dict[str, Any]:
    try:
        return dict(json.loads((folder / _RECEIPT).read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
