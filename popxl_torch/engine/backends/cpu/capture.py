"""Run a loop without Python, by recording its calls into C and replaying them.

A small model's block takes as long to interpret as its weights take to read. Its calls are the same
for every token, and so are their addresses while the recording keeps their tensors alive. The
compiler has checked that those calls do all the work that differs from run to run.
"""

import itertools
from collections import Counter
from typing import Any, Callable, Hashable, List, Optional, Sequence, Tuple

import torch
from torch import Tensor

from .. import usage
from .library import Call, Library, recorded_calls, words

# The entry points that share out their work.
_THREADED = {"panels", "panels_in_pairs", "quantized", "read_tokens"}


class Replay:
    """The CPU's `Capture`."""

    def __init__(self, library: Library, count_moves: Callable[[], int]) -> None:
        self._library, self._count_moves = library, count_moves
        self._recording: Optional[Recording] = None
        #: While recording: each step, its round, and the calls that one replica made for it.
        self._steps: List[Tuple[Hashable, int, List[Call]]] = []
        self._rounds: Counter[Any] = Counter()

    def watch(self, step: Hashable, function: Callable[..., Any]) -> Callable[..., Any]:
        token = object()

        def call(*operands: Any) -> Any:
            self._rounds[token] += 1
            self._steps.append((step, self._rounds[token], []))
            earlier = recorded_calls.set(self._steps[-1][2])
            try:
                return function(*operands)
            finally:
                recorded_calls.reset(earlier)

        return call

    def __call__(self, loop: Callable[..., Sequence[Tensor]], *operands: Tensor) -> Any:
        if self._recording and self._recording.conditions != self._conditions():
            self.discard()
        if not (self._recording and self._recording.replay(operands)):
            self._recording = self._record(loop, operands)  # If a kernel failed, this raises why.
        return [result.clone() for result in self._recording.results]

    def discard(self) -> None:
        self._recording = None

    def _conditions(self) -> Tuple[int, int]:
        return self._count_moves(), torch.get_num_threads()

    def _record(
        self, loop: Callable[..., Sequence[Tensor]], operands: Sequence[Tensor]
    ) -> "Recording":
        usage.note("captured", "repeat")
        own = [t.clone(memory_format=torch.contiguous_format) for t in operands]
        try:
            results = loop(*own)
            by_round = itertools.groupby(self._steps, key=lambda step: step[:2])
            steps = [[calls for _, _, calls in replicas] for _, replicas in by_round]
        finally:
            self._steps, self._rounds = [], Counter()
        return Recording(self._library, own, results, steps, self._conditions())


class Recording:
    def __init__(
        self,
        library: Library,
        operands: Sequence[Tensor],
        results: Sequence[Tensor],
        steps: List[List[List[Call]]],
        conditions: Tuple[int, int],
    ) -> None:
        """`steps` has the calls of each replica, for each step that ran."""
        self.results, self.conditions = results, conditions
        self._library, self._operands = library, operands
        self._steps = steps  # They keep their tensors alive.
        rows = [row for replicas in steps for row in self._rows(replicas)]
        width = max(map(len, rows), default=0)
        padded = [row + [0] * (width - len(row)) for row in rows]
        self._table = torch.tensor(padded, dtype=torch.int64, device="cpu")
        self._extent = len(rows), 8 * width

    def replay(self, operands: Sequence[Tensor]) -> bool:
        """Repeat the calls on new operands. Return whether all succeeded."""
        for own, operand in zip(self._operands, operands):
            own.copy_(operand)
        return not self._library.call("replay", self._table, *self._extent)

    def _rows(self, replicas: List[List[Call]]) -> List[List[int]]:
        """Lay out a step's calls as small.c's `Call`.

        If the replicas divide among the threads, they run at once, on one thread each.
        """
        together, threads = 1, torch.get_num_threads()
        is_threaded = all(len(calls) == 1 and calls[0].name in _THREADED for calls in replicas)
        if is_threaded and len(replicas) % threads == 0:
            together, threads = len(replicas), 1
        return [
            [together, self._library.address(name), threads, *words(arguments)]
            for calls in replicas
            for name, arguments in calls
        ]
