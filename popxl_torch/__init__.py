"""PopXL on PyTorch. Importing this package is cheap, and changes nothing until `activate`."""

from typing import TYPE_CHECKING, Any, ContextManager

from . import _environment
from .engine.ir.notices import PortabilityWarning, SimulatorWarning

if TYPE_CHECKING:
    from .engine.runtime.profiling import Profile

__all__ = ["PortabilityWarning", "SimulatorWarning", "activate", "listing", "profile"]


def activate() -> None:
    """Make `popxl`, `popxl_addons`, `popart` and `popdist` importable.

    An installed Poplar SDK always wins, and its packages are never mixed with ours.
    """
    _environment.activate()


def listing(program: Any) -> str:
    """An Ir or a graph as text, with a line for each op, followed by the graphs that it calls.

    A Session stands for its Ir, and the addons' wrappers for their graph. A fast-mode Session adds
    a line for each loop, which says whether it is captured.
    """
    activate()
    from popxl._listing import listing

    return listing(program)


def profile() -> ContextManager["Profile"]:
    """Measure the time and memory of every Session's runs inside a `with` block."""
    from .engine.runtime.profiling import recording

    return recording()


def pytest_addoption() -> None:
    """Serves `pytest -p popxl_torch`. This is the first hook, before any conftest is imported."""
    import pytest

    try:
        _environment.take_over()
    except _environment.SettingError as error:
        raise pytest.UsageError(str(error)) from None
