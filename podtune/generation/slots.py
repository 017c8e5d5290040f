"""`Slots`: the host's record of what the key-value cache holds."""

import hashlib
from dataclasses import dataclass, field, replace
from typing import Collection, Dict, Iterable, List, Mapping, Optional, Sequence, Tuple, Union

import numpy as np

from modelling.paging import PAGE_SIZE, count_pages
from podtune.generation.pages import Pages
from podtune.programs.generation import GenerationProgram, Row, Source


@dataclass
class _Sequence:
    tokens: List[int] = field(default_factory=list)
    pages: List[int] = field(default_factory=list)
    source: Optional[Source] = None
    keys: Optional[List[bytes]] = None  # Of its full pages, if later sequences may reuse them.


class Slots:
    """The slots, which each hold one sequence of up to `capacity` tokens in pages of the cache.

    Slot `n` lies on data-parallel copy `n % copies` of the model.
    """

    def __init__(self, program: GenerationProgram) -> None:
        self._program, self._copies = program, program.copies
        self.capacity, self.per_copy = program.capacity, program.slots_per_copy
        count = self._copies * self.per_copy
        self._free = [set(range(copy, count, self._copies)) for copy in range(self._copies)]
        self._pages = [Pages(program.pages_per_copy) for _ in range(self._copies)]
        self._promised = [0] * count  # The pages that each taken slot may come to need.
        self._sequences = [_Sequence() for _ in range(count)]

    def __len__(self) -> int:
        return len(self._sequences)

    @property
    def free(self) -> int:
        return sum(map(len, self._free))

    def could_hold(self, *needs: Tuple[int, int]) -> bool:
        """Return whether one empty copy could hold so many sequences of such lengths."""
        pages = sum(count * count_pages(min(length, self.capacity)) for count, length in needs)
        slots = sum(count for count, _ in needs)
        return slots <= self.per_copy and pages <= self._program.pages_per_copy

    def take(self, count: int, length: int) -> List[int]:
        """Reserve `count` slots and the pages for `length` tokens in each, or return none.

        They lie on one copy of the model: of those with room, the one with the most free slots.
        """
        pages, copies = count_pages(min(length, self.capacity)), self._copies
        for copy in sorted(range(copies), key=lambda copy: -len(self._free[copy])):
            unpromised = self._program.pages_per_copy - sum(self._promised[copy::copies])
            if count <= len(self._free[copy]) and count * pages <= unpromised:
                taken = sorted(self._free[copy])[:count]
                self._free[copy].difference_update(taken)
                for slot in taken:
                    self._promised[slot] = pages
                return taken
        return []

    def release(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._replace(slot, _Sequence())
            self._promised[slot] = 0
            self._free[slot % self._copies].add(slot)

    def start(self, slot: int, prompt: Sequence[int], reuse: bool = False) -> List[int]:
        """Begin a new sequence in a slot, and return the tokens with which to `extend` it.

        With `reuse` it starts from the pages of any earlier one that had `reuse` and the same
        start. An encoder-decoder takes the prompt as its source, and starts from its own token.
        """
        config, tokens = self._program.config, list(prompt)
        if not tokens:
            raise ValueError("A prompt needs at least one token.")
        if config.encoder:
            assert config.decoder_start_id is not None
            self._require_room(len(tokens))
            self._replace(slot, _Sequence(source=Source(slot // self._copies, len(tokens), tokens)))
            return [config.decoder_start_id]
        sequence = self._known_start(slot, tokens[:-1]) if reuse else _Sequence()
        self._replace(slot, sequence)
        return tokens[len(sequence.tokens) :]

    def prefill(self, slot: int, prompt: Sequence[int]) -> np.ndarray:
        """Replace a slot's sequence with a prompt, and return the next token's logits."""
        return self.extend({slot: self.start(slot, prompt)})[slot]

    def extend(self, additions: Mapping[int, Union[int, Sequence[int]]]) -> Dict[int, np.ndarray]:
        """Append a token, or several, to each of some slots, and return their next logits."""
        return {slot: logits[-1] for slot, logits in self.extend_fully(additions, ()).items()}

    def extend_fully(
        self, additions: Mapping[int, Union[int, Sequence[int]]], checked: Collection[int]
    ) -> Dict[int, List[np.ndarray]]:
        """Like `extend`, but the `checked` slots get the logits after each of their new tokens.

        Only those tokens may be dropped again with `truncate`, if the sequence has `reuse`.
        """
        moves: List[List[Tuple[int, int]]] = [[] for _ in range(self._copies)]
        rows: List[Tuple[int, Row]] = []
        for slot, given in additions.items():
            tokens = np.ravel(given).tolist()
            # Cross-attention takes one token of a sequence at a time.
            singly = slot in checked or self._program.config.encoder
            for piece in [[token] for token in tokens] if singly else [tokens]:
                rows.append((slot, self._append(slot, piece, moves[slot % self._copies])))
        if any(moves):
            self._program.copy(moves)
        logits: Dict[int, List[np.ndarray]] = {slot: [] for slot in additions}
        for (slot, _), found in zip(rows, self._program.extend([row for _, row in rows])):
            logits[slot].append(found)
        for slot in additions.keys() - set(checked):
            self._remember(slot)
        return logits

    def tokens(self, slot: int) -> Sequence[int]:
        return self._sequences[slot].tokens

    def truncate(self, slot: int, length: int) -> None:
        sequence, kept = self._sequences[slot], count_pages(length)
        self._pages[slot % self._copies].drop(sequence.pages[kept:])
        del sequence.tokens[length:], sequence.pages[kept:]
        self._remember(slot)

    def fork(self, parents: Mapping[int, int]) -> None:
        """Give each slot its parent's sequence. They share its pages until one writes to them.

        A source is shared too: the slot that took it must not start anew meanwhile.
        """
        for slot, parent in parents.items():
            if (slot - parent) % self._copies or parents.get(parent, parent) != parent:
                raise ValueError(
                    f"Slot {slot} cannot fork from slot {parent}, which must lie on the same "
                    "copy of the model and keep its own sequence."
                )
        for slot, parent in parents.items():
            old = self._sequences[parent]
            keys = None if old.keys is None else list(old.keys)
            self._replace(slot, replace(old, tokens=old.tokens[:], pages=old.pages[:], keys=keys))

    def _replace(self, slot: int, sequence: _Sequence) -> None:
        pages = self._pages[slot % self._copies]
        pages.share(sequence.pages)
        pages.drop(reversed(self._sequences[slot].pages))  # So that ends go before their starts.
        self._sequences[slot] = sequence

    def _append(self, slot: int, tokens: List[int], moves: List[Tuple[int, int]]) -> Row:
        """Record new tokens, and return their row. A page that needs copying joins `moves`."""
        sequence, pages = self._sequences[slot], self._pages[slot % self._copies]
        own, start, source = sequence.pages, len(sequence.tokens), sequence.source
        self._require_room(start + len(tokens))
        if start % PAGE_SIZE and pages.is_shared(own[-1]):
            moves.append((own[-1], pages.new()))
            pages.drop(own[-1:])
            own[-1] = moves[-1][1]
        sequence.tokens += tokens
        own += [pages.new() for _ in range(count_pages(len(sequence.tokens)) - len(own))]
        sequence.source = source and source._replace(tokens=())
        return Row(slot % self._copies, own, start, tokens, source)

    def _require_room(self, length: int) -> None:
        if length > self.capacity:
            raise ValueError(f"A slot has {self.capacity} positions, not {length}.")

    def _known_start(self, slot: int, tokens: List[int]) -> _Sequence:
        keys: List[bytes] = []
        found: List[int] = []
        while key := _next_key(tokens, keys):
            page = self._pages[slot % self._copies].find(key)
            if page is None:
                break
            keys.append(key)
            found.append(page)
        return _Sequence(tokens[: PAGE_SIZE * len(found)], found, keys=keys)

    def _remember(self, slot: int) -> None:
        sequence = self._sequences[slot]
        while sequence.keys is not None and (key := _next_key(sequence.tokens, sequence.keys)):
            self._pages[slot % self._copies].remember(sequence.pages[len(sequence.keys)], key)
            sequence.keys.append(key)


def _next_key(tokens: List[int], keys: List[bytes]) -> Optional[bytes]:
    """Return the key of the page after those of `keys`, if the tokens fill it."""
    page = tokens[PAGE_SIZE * len(keys) : PAGE_SIZE * (len(keys) + 1)]
    if len(page) < PAGE_SIZE:
        return None
    return hashlib.sha256(b"".join(keys[-1:]) + np.array(page, np.int64).tobytes()).digest()
