"""The headerless files that back memory-mapped variables."""

import math
import os
from pathlib import Path
from typing import Callable, Optional, Tuple

import numpy as np


def open_memmap(
    path: Path,
    shape: Tuple[int, ...],
    dtype: np.dtype,
    initial: Optional[Callable[[], np.ndarray]],
    read_only_if_exists: bool,
) -> np.memmap:
    """Map the file. A missing one is first made from `initial()`, or left empty without it."""
    size, existed = math.prod(shape) * dtype.itemsize, path.exists()
    if not existed:
        # Made under another name, so that a later run never reuses half a file.
        partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
        data = None if initial is None else initial()
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            if data is not None:
                np.ascontiguousarray(data).tofile(file)
            file.truncate(size)
        partial.replace(path)
    elif path.stat().st_size != size:
        raise ValueError(
            f"{path} has {path.stat().st_size} bytes, but {dtype} of shape {shape} takes {size}. "
            "It belongs to another model or split: use another memmap_dir."
        )
    return np.memmap(path, dtype, "r" if existed and read_only_if_exists else "r+", shape=shape)
