"""`Slots`: the host's record of what the key-value cache holds."""

import itertools
from typing import Dict, Iterable, List, Mapping, Optional, Sequence, Tuple

import numpy as np

from podtune.programs.generation import GenerationProgram, Row, Span


class Slots:
    """The cache's slots, which each hold one sequence of up to `capacity` tokens.

    Slot `n` lies on data-parallel copy `n % copies` of the model, where its index is `n // copies`.
    """

    def __init__(self, program: GenerationProgram) -> None:
        self._program, self._copies = program, program.copies
        self.capacity, self.per_copy = program.capacity, program.slots_per_copy
        count = self._copies * self.per_copy
        self._free = [set(range(copy, count, self._copies)) for copy in range(self._copies)]
        # A stamp for each filled position. Equal stamps mean equal keys and values up to there.
        self._stamps: List[List[int]] = [[] for _ in range(count)]
        self._new_stamps = itertools.count()
        self._sources: List[Optional[Tuple[int, int]]] = [None] * count  # As in `Row.source`.

    def __len__(self) -> int:
        return len(self._stamps)

    def take(self, count: int) -> List[int]:
        """Reserve `count` slots on the copy that has the most free, or none if it has too few."""
        free = max(self._free, key=len)
        taken = sorted(free)[:count] if count <= len(free) else []
        free.difference_update(taken)
        return taken

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._stamps[slot], self._sources[slot] = [], None
            self._free[slot % self._copies].add(slot)

    def prefill(self, slot: int, prompt: Sequence[int]) -> np.ndarray:
        """Replace a slot's sequence with a prompt, and return the next token's logits.

        An encoder-decoder takes the prompt as its source, and its sequence is its start token.
        """
        if not len(prompt):
            raise ValueError("A prompt needs at least one token.")
        self._stamps[slot], self._sources[slot] = [], None
        [row] = self._append({slot: prompt})
        if self._program.config.encoder:
            del self._stamps[slot][1:]
            self._sources[slot] = (len(prompt) - 1, row.index_on_copy)
        return self._program.prefill(row)

    def extend(self, tokens: Mapping[int, int]) -> Dict[int, np.ndarray]:
        """Append a token to each of some slots, in one run, and return their next logits."""
        rows = self._append({slot: (token,) for slot, token in tokens.items()})
        return dict(zip(tokens, self._program.decode(rows)))

    def fork(self, parents: Mapping[int, int]) -> None:
        """Give each slot its parent's sequence, copying only the positions in which they differ.

        A source is shared, not copied: the slot that took it must not be prefilled meanwhile.
        """
        copies, spans = self._copies, []
        for slot, parent in parents.items():
            if slot % copies != parent % copies or parents.get(parent, parent) != parent:
                raise ValueError(
                    f"Slot {slot} cannot fork from slot {parent}, which must lie on the same "
                    "copy of the model and keep its own sequence."
                )
            held, wanted = self._stamps[slot], self._stamps[parent]
            shared = min(len(held), len(wanted))
            while shared and held[shared - 1] != wanted[shared - 1]:
                shared -= 1
            differing = range(shared, len(wanted))
            spans.append(Span(slot % copies, parent // copies, slot // copies, differing))
        self._program.copy(spans)
        for slot, parent in parents.items():
            self._stamps[slot] = list(self._stamps[parent])
            self._sources[slot] = self._sources[parent]

    def _append(self, additions: Mapping[int, Sequence[int]]) -> List[Row]:
        """Record new tokens at the ends of some slots, and return the rows that write them."""
        copies, rows = self._copies, []
        for slot, tokens in additions.items():
            start, count = len(self._stamps[slot]), len(tokens)
            if start + count > self.capacity:
                raise ValueError(f"A slot has {self.capacity} positions, not {start + count}.")
            self._stamps[slot] += itertools.islice(self._new_stamps, count)
            rows.append(Row(slot % copies, slot // copies, start, tokens, self._sources[slot]))
        return rows
