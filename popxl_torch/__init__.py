"""PopXL on PyTorch. Importing this package is cheap, and changes nothing until `activate`."""

import sys
from pathlib import Path

__all__ = ["activate"]


def activate() -> None:
    """Make `popxl`, `popxl_addons`, `popart` and `popdist` importable.

    They go last on the path, so that an installed Poplar SDK always wins.
    """
    api = str(Path(__file__).parent / "api")
    if api not in sys.path:
        sys.path.append(api)
