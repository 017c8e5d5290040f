"""Runs a decoding loop without Python, by recording its calls into C and repeating them.

A small model's block takes as long to interpret as its weights take to read. Its calls are the same
for every token, and so are their addresses if each result is given memory of its own. The recording
checks, step by step, that those calls did all the work. If not, the loop stays in Python.
"""

import itertools
import math
from typing import Any, Callable, Dict, Iterable, Iterator, List, Optional, Sequence, Set, Tuple

import torch
from torch import Tensor

from ..backends.cpu import compiled, small
from ..ir.graph import Result
from ..ops import fused
from ..ops.collectives import ALL_REDUCE
from ..ops.control import REMOTE_LOAD, REMOTE_STORE, REPEAT
from ..runtime.storage import Moves
from .layouts import PACKED_MATMUL
from .program import Block, Register, Step

_PRODUCTS = (PACKED_MATMUL, fused.QUANTIZED_PRODUCT)
_THREADED = (*_PRODUCTS, fused.READ_CACHE)
_IN_C = (*_THREADED, fused.WRITE_CACHE)
_SMALL: Dict[str, Callable[..., Optional[Tensor]]] = {
    "add": small.add,
    "mul": small.multiply,
    "gelu": small.gelu,
    "layer_norm": small.layer_norm,
    "rotary_pos_embed": small.rotate,
}
_MOST_KEPT = 1 << 22  # elements. With larger results, Python's time no longer matters.
_MOST_ARGUMENTS = 17  # as in small.c


def replayable_loops(program: Block) -> Iterator[Step]:
    """Those that load weights, multiply a few rows by them, and do little else."""
    for loop in (step for step in program.walk() if step.op is REPEAT):
        (body,) = loop.bodies
        own = {output for step in body.steps for output in step.outputs}
        weights = {step.inputs[1] for step in body.steps if step.op in _PRODUCTS}
        if weights and weights <= own and not any(step.bodies for step in body.steps):
            made = [step.outputs[0] for step in body.steps if _allocates(step)]
            if _size(made) * loop.attrs["count"] + _size(body.reads() - own) <= _MOST_KEPT:
                yield loop


def _size(registers: Iterable[Register]) -> int:
    return sum(math.prod(register.spec.shape) for register in registers)


def _small_form(step: Step) -> Optional[Callable[..., Optional[Tensor]]]:
    return small.all_reduce if step.op.run is ALL_REDUCE.run else _SMALL.get(step.op.name)


def _allocates(step: Step) -> bool:
    return step.op.run is not None and step.op.result is Result.FRESH and not step.op.mutates


class Replay:
    """Called with a loop, as a function, and with all that the loop reads."""

    def __init__(self, varying: Sequence[bool], moves: Moves) -> None:
        """`varying` is false for the operands that are the same in each run, such as a counter."""
        self._varying, self._moves = varying, moves
        self._recording: Optional[_Recording] = None
        self._is_recording, self._has_failed = False, False

    def __call__(self, loop: Callable[..., Sequence[Tensor]], *operands: Tensor) -> Any:
        repeat = compiled.kernel("small", "repeat")
        if self._has_failed or not repeat:
            return loop(*operands)
        made = self._recording
        if not made or made.conditions != self._conditions():
            return self._record(loop, operands)
        for held, operand in zip(made.operands, operands):
            held.copy_(operand)
        if repeat(made.table, len(made.calls)):  # Python names the fault.
            return loop(*operands)
        return [result.clone() for result in made.results]

    def watch(self, step: Step, function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call for a step of the loop."""
        in_c = _small_form(step)

        def call(*operands: Any) -> Any:
            made = self._recording if self._is_recording else None
            before = len(made.calls) if made else 0
            results = in_c(*operands, **step.attrs) if in_c else None
            results = function(*operands) if results is None else results
            if made and not made.explains(step, operands, results, made.calls[before:]):
                self._has_failed = True
            return results

        return call

    def _conditions(self) -> Any:
        return self._moves.count, torch.get_num_threads()

    def _record(self, loop: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]) -> Any:
        self._recording = made = _Recording(operands, self._varying)
        self._is_recording = True
        try:
            with compiled.recording(made.calls):
                made.results = loop(*made.operands)
        finally:
            self._recording, self._is_recording = None, False
        if not self._has_failed:
            made.finish(self._conditions())
            self._recording = made
        return [result.clone() for result in made.results]


class _Recording:
    def __init__(self, operands: Sequence[Tensor], varying: Sequence[bool]) -> None:
        self.operands = [t.clone(memory_format=torch.contiguous_format) for t in operands]
        self.calls: List[compiled.Call] = []  # They keep their tensors alive.
        self.results: Sequence[Tensor] = ()
        self.conditions: Any = None
        self._kept: List[Any] = []  # so that no two values ever have one address
        self._made: List[Tuple[Step, int]] = []  # each replica's step, and its number of calls
        self._loaded: Set[Any] = set()
        #: The memory whose content may differ from run to run.
        self._varying = _memory([t for t, varies in zip(self.operands, varying) if varies])

    def explains(
        self, step: Step, operands: Any, results: Any, calls: Sequence[compiled.Call]
    ) -> bool:
        """Whether repeating `calls` would always repeat the step."""
        self._kept += [operands, results]
        self._made.append((step, len(calls)))
        read, written, op = _memory(operands), _memory(results), step.op
        if op is REMOTE_LOAD:
            self._varying |= written
            self._loaded.add((step.attrs["buffer"], id(operands[0]), id(results)))
            return not read & self._varying
        if op is REMOTE_STORE:  # Only of what was loaded from that slot, and changed in place.
            return (step.attrs["buffer"], *map(id, operands)) in self._loaded
        if op.run is None or op.has_effects or _memory(operands[: op.mutates]) - self._varying:
            return False
        if not calls:
            is_view = op.result is not Result.FRESH and len(operands) == 1 and written == read
            return is_view or not (read & self._varying or op.mutates or op.collective)
        self._varying |= written
        is_known = op in _IN_C or _small_form(step) is not None
        given = _tensors([arguments for _, arguments in calls])
        # Each operand itself: another view of its memory may have been used outside C.
        takes_all = set(map(id, _tensors(operands))) <= set(map(id, given))
        return is_known and takes_all and written <= _memory(given)

    def finish(self, conditions: Any) -> None:
        """Where the replicas' calls for a step divide among the threads, each gets just one."""
        threads, calls, rows = torch.get_num_threads(), iter(self.calls), []
        for (step, each), made in itertools.groupby(self._made):
            count = each * len(list(made))
            at_once = each == 1 and step.op in _THREADED and count % threads == 0
            for call in itertools.islice(calls, count):
                *words, own_threads = compiled.words(*call)
                rows.append([count, *words, 1] if at_once else [1, *words, own_threads])
        self.table = torch.tensor([row + [0] * (2 + _MOST_ARGUMENTS - len(row)) for row in rows])
        self.conditions = conditions


def _tensors(values: Any) -> List[Tensor]:
    if isinstance(values, (list, tuple)):
        return [t for value in values for t in _tensors(value)]
    return [values] if isinstance(values, Tensor) else []


def _memory(values: Any) -> Set[int]:
    return {t.untyped_storage().data_ptr() for t in _tensors(values)}
