"""Gives a launched program its own `modelling`, and podtune's only if it has none.

Python would prefer podtune's to a folder without `__init__.py`, and to any that the program
appends to `sys.path`. The launcher puts this module first, and it replaces itself with its choice.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Optional

_HERE = Path(__file__).resolve().parent
_INSTALLED = _HERE.parent.parent


def _find(*skipped: Path) -> Optional[ModuleSpec]:
    entries = [entry for entry in sys.path if Path(entry).resolve() not in skipped]
    spec = PathFinder.find_spec(__name__, entries)
    if spec is None or spec.has_location:
        return spec
    folders = spec.submodule_search_locations or []
    return spec if any(any(Path(folder).rglob("*.py")) for folder in folders) else None


_spec = _find(_HERE, _INSTALLED) or _find(_HERE)
if _spec is None:
    raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)
sys.modules[__name__] = _module = module_from_spec(_spec)
if _spec.loader:
    _spec.loader.exec_module(_module)
