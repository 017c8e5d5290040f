"""Reach any path from libraries that take only UTF-8, such as safetensors and tokenizers."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator


@contextmanager
def utf8_path(path: Path) -> Iterator[Path]:
    """Yield the path if its bytes are its name in UTF-8, or else a temporary link to it."""
    if os.fsencode(path) == str(path).encode(errors="replace"):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="podtune-") as folder:
        link = Path(folder, "link")
        link.symlink_to(path.absolute())
        yield link
