"""Which kernels and captures have run. Unlike a profile, this changes nothing in how they run."""

from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Iterator, List, Set, Tuple

from .protocol import Kernel

#: A kernel's name, and its op's.
Use = Tuple[str, str]
_open: List[Set[Use]] = []


@contextmanager
def recording() -> Iterator[Set[Use]]:
    """Collect what runs in the block, of the programs that are also compiled in it."""
    used: Set[Use] = set()
    _open.append(used)
    try:
        yield used
    finally:
        _open[:] = [other for other in _open if other is not used]


def note(name: str, op: str) -> None:
    for used in _open:
        used.add((name, op))


def noting(kernel: Kernel) -> Kernel:
    """Return a kernel that notes its runs. Outside a recording, programs pay nothing for that."""

    def run(*operands: Any, **attrs: Any) -> Any:
        note(kernel.name, kernel.op.name)
        return kernel.run(*operands, **attrs)

    return replace(kernel, run=run) if _open else kernel
