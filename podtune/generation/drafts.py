"""Guess a request's next tokens cheaply, so that the model can check several in one step."""

from typing import Dict, List, Mapping, NamedTuple, Optional, Protocol, Sequence

import numpy as np

from podtune.errors import InputError
from podtune.generation.slots import Slots
from podtune.job import Job
from podtune.programs.generation import GenerationProgram

_SHORTEST_MATCH, _LONGEST_MATCH = 3, 8


class Wish(NamedTuple):
    source: Sequence[int]  # An encoder's tokens, or none.
    tokens: Sequence[int]  # The decoder's, so far.
    most: int


class Drafter(Protocol):
    def guess(self, wishes: Mapping[int, Wish]) -> Dict[int, List[int]]:
        """Return up to `most` tokens for each slot."""

    def forget(self, slots: Optional[Sequence[int]] = None) -> None:
        """Hear that the requests in these slots, or in all, have ended."""

    def close(self) -> None: ...


class NgramDrafter:
    """Guesses that the text goes on as it did after the same few tokens before."""

    def guess(self, wishes: Mapping[int, Wish]) -> Dict[int, List[int]]:
        return {slot: _continue_a_repeat(wish) for slot, wish in wishes.items()}

    def forget(self, slots: Optional[Sequence[int]] = None) -> None:
        pass

    def close(self) -> None:
        pass


def _continue_a_repeat(wish: Wish) -> List[int]:
    ids = np.array([*wish.source, *wish.tokens])
    ends, matched = np.arange(len(ids) - 1), 0
    while matched < min(_LONGEST_MATCH, len(ids)):
        longer = ends[ends >= matched]
        longer = longer[ids[longer - matched] == ids[-1 - matched]]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if matched < _SHORTEST_MATCH:
        return []
    # A short match is often chance, and a wrong guess costs time.
    count = wish.most if matched > _SHORTEST_MATCH + 1 else min(wish.most, _SHORTEST_MATCH)
    return np.resize(ids[ends[-1] + 1 :], count).tolist()


class ModelDrafter:
    """Takes a smaller model's greedy tokens. Its slots mirror those of the large one."""

    def __init__(self, job: Job, large: Job, slots: int, capacity: int, beams: int) -> None:
        _require_same_tokens(job, large)
        sizes = {"slots": slots, "capacity": capacity, "beams": beams}
        self._program = job.load(lambda: GenerationProgram(job.config, job.device, **sizes))
        self._shared_ids = min(job.config.vocab_size, large.config.vocab_size)
        self._slots = Slots(self._program)

    def guess(self, wishes: Mapping[int, Wish]) -> Dict[int, List[int]]:
        limit = self._program.config.max_positions
        additions = {
            slot: self._catch_up(slot, wish)
            for slot, wish in wishes.items()
            if max(len(wish.tokens) + wish.most, len(wish.source)) <= limit
        }
        guesses: Dict[int, List[int]] = {slot: [] for slot in additions}
        while additions:
            for slot, logits in self._slots.extend(additions).items():
                guesses[slot].append(int(logits[: self._shared_ids].argmax()))
            additions = {s: own[-1:] for s, own in guesses.items() if len(own) < wishes[s].most}
        return guesses

    def forget(self, slots: Optional[Sequence[int]] = None) -> None:
        if slots is None:
            self._slots = Slots(self._program)
        else:
            self._slots.release(slots)

    def close(self) -> None:
        self._program.__exit__(None, None, None)

    def _catch_up(self, slot: int, wish: Wish) -> List[int]:
        """Drop the guesses that were wrong, and return the tokens that the slot lacks."""
        if not self._slots.tokens(slot):
            self._slots.start(slot, wish.source or wish.tokens)
        held, wanted = self._slots.tokens(slot), wish.tokens[:-1]
        differing = (place for place, pair in enumerate(zip(held, wanted)) if len(set(pair)) > 1)
        kept = next(differing, min(len(held), len(wanted)))
        self._slots.truncate(slot, kept)
        return list(wish.tokens[kept:])


def _require_same_tokens(small: Job, large: Job) -> None:
    names = f"--draft_model {small.source.name}", large.source.name
    if (small.config.encoder is None) != (large.config.encoder is None):
        raise InputError("Of {} and {}, only one has an encoder. Give a like model.".format(*names))
    known = {number: token for token, number in large.source.tokenizer.get_vocab().items()}
    for token, number in small.source.tokenizer.get_vocab().items():
        if known.get(number, token) != token:
            raise InputError(
                f"Token {number} is {token!r} in {names[0]}, but {known[number]!r} in {names[1]}. "
                "Give a model with the same tokenizer."
            )
