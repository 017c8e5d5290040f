"""`Running`: how far one request has come, from reading its prompt to its last token."""

from typing import Dict, List, Mapping, Optional, Sequence

import numpy as np

from modelling.paging import PAGE_SIZE
from podtune.errors import RunError
from podtune.generation.beams import BeamSearch
from podtune.generation.request import Request
from podtune.generation.rules import log_softmax
from podtune.generation.sampling import Sampler, scored
from podtune.generation.slots import Slots
from podtune.generation.text import Continuation

_LONGEST_PAUSE = 16  # steps without a guess


class Running:
    def __init__(self, request: Request, continuation: Continuation, reserved: List[int]) -> None:
        """`reserved` has a slot for each beam, all on one copy of the model."""
        self.request, self.reserved, self.slot = request, reserved, reserved[0]
        self._continuation, self._prompt = continuation, request.rules.initial.ids.tolist()
        self._search = (BeamSearch if reserved[1:] else Sampler)(request.rules, request.seed)
        #: The tokens of the decoder's prompt that earlier steps have read, once it has started.
        self.position: Optional[int] = None
        self.has_overtaken = False
        self._chunk_end = self._written = self._pause = self._misses = 0
        #: For the next step: each live beam's slot and token, and the slots to fork beforehand.
        self.tokens: Dict[int, int] = {}
        self.parents: Dict[int, int] = {}

    @property
    def is_scoring(self) -> bool:
        """Whether its chunk needs the logits after every token."""
        first = self.request.scores_from
        return first is not None and self._chunk_end >= first

    @property
    def unread(self) -> int:
        return len(self._prompt) - (self.position or 0)

    def could_reuse_next_page(self, other: "Running") -> bool:
        """Return whether the page that another is reading would spare this one reading it."""
        if other.position is None or not (self.request.reuses_cache and other.request.reuses_cache):
            return False
        end = (other.position // PAGE_SIZE + 1) * PAGE_SIZE
        is_within = end < (self.request.scores_from or len(self._prompt))
        return is_within and self._prompt[:end] == other._prompt[:end]

    def start(self, slots: Slots, has_encoder: bool) -> None:
        request = self.request
        known = request.token_ids[: None if has_encoder else request.scores_from]
        slots.start(self.slot, known, request.reuses_cache)
        self.position = self._continuation.reused = len(slots.tokens(self.slot))

    def next_chunk(self, room: int) -> List[int]:
        """Return the next tokens of the prompt. Those that predict scored ones come apart."""
        assert self.position is not None
        border = (self.request.scores_from or 0) - 1
        self._chunk_end = min(
            self.position + room, border if self.position < border else len(self._prompt)
        )
        return self._prompt[self.position : self._chunk_end]

    def have_read(self, logits: Sequence[np.ndarray]) -> None:
        assert self.position is not None
        alternatives = self.request.rules.decoding.top_logprobs
        following = self._prompt[self.position + 1 :] if self.is_scoring else []
        self.position = self._chunk_end
        try:
            for token, row in zip(following, logits):
                self._continuation.prompt_tokens.append(
                    scored(token, log_softmax(row), alternatives)
                )
        except RunError as error:
            self._continuation.end(error)
        if self.position == len(self._prompt):
            self.advance({self.slot: logits[-1]})

    def advance(self, logits: Mapping[int, np.ndarray]) -> None:
        """Choose the next tokens, from the logits of each beam's slot."""
        if self._continuation.is_done:
            return
        try:
            final, beams = self._search.advance(list(logits.values()))
        except RunError as error:
            self._continuation.end(error)
            return
        self._continuation.tokens += final
        self._written += 1
        self.tokens, self.parents, slots = {}, {}, list(logits)
        parents = [slots[row] for row, _ in beams]
        spare = [slot for slot in self.reserved if slot not in parents]
        for slot, (_, token) in zip(parents, beams):
            if slot in self.tokens:  # A beam's first child stays, and the others need a slot.
                parent, slot = slot, spare.pop(0)
                self.parents[slot] = parent
            self.tokens[slot] = token
        if not beams:
            self._continuation.end()

    def worth_guessing(self, most: int) -> int:
        """Return how many tokens to guess in this step: none for beams, or soon after a miss."""
        self._pause -= 1
        if self.reserved[1:] or self._pause >= 0:
            return 0
        return max(0, min(most, self.request.rules.max_tokens - self._written - 1))

    def check(self, guess: Sequence[int], logits: Sequence[np.ndarray]) -> int:
        """Choose tokens as if there were no guess, while they agree with it. Count those that do.

        So each is drawn from the model's own distribution, with the random numbers that it would
        have had anyway.
        """
        right = 0
        self.advance({self.slot: logits[0]})
        while right < len(guess) and self.tokens.get(self.slot) == guess[right]:
            right += 1
            self.advance({self.slot: logits[right]})
        self._misses = 0 if right else self._misses + 1
        self._pause = min(2**self._misses // 2, _LONGEST_PAUSE)
        return right
