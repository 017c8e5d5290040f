"""The folder in which a TaskSession keeps a checkpoint."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any, Dict, Iterator, Optional

import numpy as np


class CheckpointFolder:
    """`model/<key>.npz` for each variable, `session_info.json`, and the data loader's file."""

    def __init__(self, path: Path) -> None:
        self.path, self.model = path, path / "model"
        self.loader_file = str(path / "dataloader.bin")
        self._info = path / "session_info.json"

    def array_keys(self) -> Iterator[str]:
        return (file.stem for file in sorted(self.model.glob("*.npz")))

    def write_array(self, key: str, array: np.ndarray) -> None:
        # Not np.savez, whose own parameters would take keys such as "file".
        archive = zipfile.ZipFile(self.model / f"{key}.npz", "w")
        with archive, archive.open(f"{key}.npy", "w", force_zip64=True) as member:
            np.lib.format.write_array(member, array, allow_pickle=False)

    def read_array(self, key: str) -> np.ndarray:
        file = self.model / f"{key}.npz"
        try:
            with np.load(file, allow_pickle=False) as archive:
                return archive[key]
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise ValueError(f"{file} does not hold an array named {key!r}: {error}") from None

    def copy_memmap(self, array: np.memmap) -> None:
        """Copy a memmap's file under the same name, by which a variable factory finds it."""
        array.flush()
        shutil.copy(str(array.filename), self.model)

    def write_info(self, text: str) -> None:
        self._info.write_text(text, "utf-8")

    def read_info(self) -> Optional[Dict[str, Any]]:
        if not self._info.exists():
            return None
        try:
            return json.loads(self._info.read_text("utf-8"))
        except ValueError as error:
            raise ValueError(f"{self._info} is not JSON: {error}") from None
