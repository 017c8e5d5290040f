"""PopXL on PyTorch. Importing this package is cheap, and changes nothing until `activate`."""

import sys
from pathlib import Path

__all__ = ["activate"]

_API_FOLDER = str(Path(__file__).parent / "api")


def activate() -> None:
    """Make `popxl`, `popxl_addons`, `popart` and `popdist` importable.

    They go last on the path, so that an installed Poplar SDK always wins.
    """
    if _API_FOLDER not in sys.path:
        sys.path.append(_API_FOLDER)
