"""The choice between compute tiles and IO tiles."""

import contextlib
from typing import Any, ContextManager

import popxl


def tile_set(use_io_tiles: bool) -> ContextManager[Any]:
    return popxl.io_tiles() if use_io_tiles else contextlib.nullcontext()
