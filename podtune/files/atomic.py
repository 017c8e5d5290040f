"""Writing a folder so that its name never points at half of it."""

import shutil
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from podtune.checkpoints.durable import flush


@contextmanager
def replacing_folder(folder: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yields an empty folder to fill, which takes the place of `folder` if no error is raised.

    Without `overwrite`, a `folder` that is not empty by then stays, and OSError is raised.
    """
    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.partial")
    previous = folder.with_name(f".{folder.name}.previous")
    if previous.exists() and not folder.exists():  # A process died between the two renames.
        previous.rename(folder)
    for leftover in (partial, previous):
        shutil.rmtree(leftover, ignore_errors=True)

    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            flush(path)
        if overwrite and folder.exists():
            folder.rename(previous)
        partial.rename(folder)
        flush(folder.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    shutil.rmtree(previous, ignore_errors=True)
