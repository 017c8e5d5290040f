"""Measure each step of a compiled program, for the profiles that are being recorded."""

import math
import time
import weakref
from typing import Any, Callable, Dict, Iterable, Iterator, Optional, Tuple

import torch

from ..compiler.program import Block, Step
from ..ir.state import Buffer
from ..ops.control import REMOTE_LOAD
from . import profiling
from .profiling import Cost, Loop, Site


class Meter:
    def __init__(self, program: Block, buffers: Iterable[Buffer], device: torch.device) -> None:
        """`buffers` has an item for each copy that this process holds."""
        self._device = device
        self._sites = dict(_sites(program, ("",), None))
        self._stored = sum(
            buffer.entries * math.prod(buffer.spec.shape) * buffer.spec.dtype.storage.itemsize
            for buffer in buffers
        )
        self._results = _Results()
        # PyTorch's first gradient imports for a second, which would be charged to some small op.
        with torch.enable_grad():
            leaf = torch.ones((), requires_grad=True)
            torch.autograd.grad(-leaf, leaf, torch.ones(()))

    def start_run(self) -> None:
        self._results = _Results()
        profiling.count_run(self._stored)

    def measured(self, step: Step, function: Callable[..., Any]) -> Callable[..., Any]:
        site = self._sites[step]

        def call(*operands: Any) -> Any:
            start = time.perf_counter()
            results = function(*operands)
            if self._device.type == "cuda":
                torch.cuda.synchronize(self._device)
            seconds = time.perf_counter() - start
            allocated = 0 if step.op is REMOTE_LOAD else self._results.add(results, operands)
            profiling.count_call(site, Cost(1, seconds, allocated, self._results.held))
            return results

        return call


class _Results:
    """Tracks the memory that one run's ops return, until PyTorch frees it."""

    def __init__(self) -> None:
        self.held = 0
        self._sizes: Dict[int, int] = {}  # by the storage's identity

    def add(self, results: Any, operands: Any) -> int:
        """Track a step's results, and return how many of their bytes are new."""
        old, allocated = _storages(operands), 0
        for key, storage in _storages(results).items():
            if key not in old and key not in self._sizes:
                self._sizes[key] = storage.nbytes()
                self.held += storage.nbytes()
                allocated += storage.nbytes()
                weakref.finalize(storage, self._release, key)
        return allocated

    def _release(self, key: int) -> None:
        self.held -= self._sizes.pop(key)


def _storages(item: Any) -> Dict[int, torch.UntypedStorage]:
    if isinstance(item, (list, tuple)):
        return {key: storage for part in item for key, storage in _storages(part).items()}
    if not isinstance(item, torch.Tensor):
        return {}
    storage = item.untyped_storage()
    return {id(storage): storage}


def describe_loop(loop: Step) -> Optional[Loop]:
    """Return the loop's name and whether it is captured, or None if this is no fast-mode loop."""
    if not (loop.is_captured or loop.obstacle):
        return None
    depth = len(loop.graphs)
    names = [step.graphs[depth] for step in loop.bodies[0].steps if step.graphs[depth:]]
    return Loop(f"{names[0] if names else 'loop'} at {loop.location}", loop.obstacle)


def _sites(
    block: Block, graphs: Tuple[str, ...], loop: Optional[Loop]
) -> Iterator[Tuple[Step, Site]]:
    """Yield each step's site. A step that the compiler added counts for the next one's graph."""
    for step in reversed(block.steps):
        graphs = step.graphs or graphs
        names = tuple(name or "main" for name in graphs)
        kernel = step.kernel.name if step.kernel else "plain"
        yield step, Site(names, step.label, kernel, step.location, loop)
        for body in step.bodies:
            yield from _sites(body, graphs, describe_loop(step) or loop)
