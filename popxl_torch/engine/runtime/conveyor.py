"""Carry offloaded entries between the host and an accelerator, ahead of the steps that use them.

A branch of a program loads and stores the same entries in the same order each time. So a run that
begins as an earlier one did is expected to go on like it, and its next loads are fetched on a
second stream while the device computes. A wrong guess costs only the copies.
"""

from collections import Counter, deque
from dataclasses import dataclass
from typing import Any, Deque, Dict, List, Optional, Tuple

import torch
from torch import Tensor

_REMEMBERED_RUNS = 8

_Access = Tuple[int, bool]  # An entry's identity, and whether it is stored.


@dataclass(eq=False)
class _Expected:
    access: _Access
    size: int = 0  # bytes, of a load
    tensor: Optional[Tensor] = None
    arrival: Any = None  # The event that follows its copy.


class Conveyor:
    """An entry is one tensor on the host, which each store overwrites.

    All device memory is taken on the computing stream, and that stream waits for a copy before it
    uses or frees the memory. So at most `ahead` bytes are held for later, however far the host
    runs in front of the device.
    """

    def __init__(self, device: torch.device, ahead: int) -> None:
        self._device, self._room = device, ahead
        self._api: Any = torch.cuda if device.type == "cuda" else torch.cpu  # whose streams idle
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
        self._entries: Dict[int, Tensor] = {}
        self._runs: Deque[List[_Access]] = deque(maxlen=_REMEMBERED_RUNS)  # the latest first
        self._so_far: List[_Access] = []
        self._alike: List[List[_Access]] = []  # The runs that began as this one has.
        self._expected: Deque[_Expected] = deque()
        self._counts: Counter[_Access] = Counter()  # of what is expected
        self._held = 0

    def start_run(self) -> None:
        self._drop_expected()
        if self._so_far:
            if self._alike:
                self._so_far = self._alike[0]
                self._runs.remove(self._so_far)
            self._runs.appendleft(self._so_far)
        self._so_far, self._alike = [], list(self._runs)

    def load(self, entry: Tensor) -> Tensor:
        expected = self._note(entry, is_store=False)
        tensor = expected.tensor if expected else None
        if tensor is None:
            tensor = self._empty_like(entry).copy_(entry, non_blocking=True)
        self._look_ahead()
        return tensor

    def store(self, entry: Tensor, value: Tensor) -> None:
        self._note(entry, is_store=True)
        entry.copy_(value, non_blocking=True)
        for later in self._expected:  # What is soon loaded again need not come back.
            if later.access == (id(entry), True):
                break
            if later.access == (id(entry), False):
                later.tensor = value
        self._look_ahead()

    def settle(self) -> None:
        """Wait for the copies, before the host reads an entry."""
        self._api.synchronize(self._device)

    def forget(self) -> None:
        """Let go of the entries, before the host replaces one."""
        if self._entries:
            self._drop_expected()
            self.settle()
            self._runs.clear()
            self._entries, self._so_far, self._alike = {}, [], []

    def _note(self, entry: Tensor, is_store: bool) -> Optional[_Expected]:
        access, place = (id(entry), is_store), len(self._so_far)
        self._entries[id(entry)] = entry
        self._so_far.append(access)
        self._alike = [run for run in self._alike if run[place : place + 1] == [access]]
        if self._expected and self._expected[0].access == access:
            return self._take_expected()
        self._drop_expected()
        return None

    def _look_ahead(self) -> None:
        run = self._alike[0] if self._alike else []
        for place in range(len(self._so_far) + len(self._expected), len(run)):
            identity, is_store = access = run[place]
            entry = self._entries[identity]
            expected = _Expected(access, 0 if is_store else entry.numel() * entry.element_size())
            if self._held + expected.size > self._room:
                return
            if not is_store and not self._counts[identity, True]:  # or that store will supply it
                self._fetch(entry, expected)
            self._expected.append(expected)
            self._counts[access] += 1
            self._held += expected.size

    def _fetch(self, entry: Tensor, expected: _Expected) -> None:
        expected.tensor = self._empty_like(entry)
        # Earlier steps may still be using that memory, or storing that entry.
        self._stream.wait_stream(self._api.current_stream(self._device))
        with self._api.stream(self._stream):
            expected.tensor.copy_(entry, non_blocking=True)
        expected.arrival = self._stream.record_event()

    def _take_expected(self) -> _Expected:
        expected = self._expected.popleft()
        self._counts[expected.access] -= 1
        self._held -= expected.size
        if expected.arrival is not None:
            self._api.current_stream(self._device).wait_event(expected.arrival)
        return expected

    def _drop_expected(self) -> None:
        """Start afresh, also from whatever Ctrl-C has left."""
        self._api.current_stream(self._device).wait_stream(self._stream)
        self._expected, self._counts, self._held = deque(), Counter(), 0

    def _empty_like(self, entry: Tensor) -> Tensor:
        return torch.empty(entry.shape, dtype=entry.dtype, device=self._device)
