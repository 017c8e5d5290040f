"""What may follow a prompt, and where its continuation ends. Sampling and beams share these."""

import math
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from podtune.errors import RunError
from podtune.generation.defaults import Decoding
from podtune.generation.text import Speller, Tail
from podtune.settings import DEFAULT_NEW_TOKENS


class Token(NamedTuple):
    id: int
    logprob: float  # The model's own, before any penalty, temperature or filter.
    text: str  # What can be shown now that this token has come.
    finish_reason: Optional[str]  # "eos", "stop" or "length" on the last token of a continuation.


class Draft(NamedTuple):
    """A continuation so far."""

    ids: np.ndarray  # The decoder's prompt, and then the new tokens.
    tokens: Tuple[Token, ...]
    tail: Tail

    @property
    def is_finished(self) -> bool:
        return self.tokens[-1].finish_reason is not None


class Limits(NamedTuple):
    """What the model and its tokenizer allow."""

    max_positions: int
    eos_ids: Sequence[int]
    undecodable_ids: np.ndarray


def log_softmax(logits: np.ndarray) -> np.ndarray:
    peak = logits.max()
    if not math.isfinite(peak):  # NaN counts as the largest.
        raise RunError(
            "The model's logits are not finite. Try --precision float32; if they still are "
            "not, its weights are damaged."
        )
    shifted = logits - peak
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


class Rules:
    """Those of one prompt. For an encoder-decoder, `start` is the decoder's first token alone."""

    def __init__(
        self, start: Sequence[int], decoding: Decoding, limits: Limits, speller: Speller
    ) -> None:
        self.decoding, self.limits, self._speller = decoding, limits, speller
        self.empty = Draft(np.array(start), (), Tail(tuple(start[-1:])))
        least, most = decoding.min_new_tokens, decoding.max_new_tokens
        self._least = decoding.min_length - len(start) if least is None else least
        if most is None:
            limit = decoding.max_length
            most = max(least or 0, limit - len(start) if limit else DEFAULT_NEW_TOKENS)
        self.most_tokens = min(most, limits.max_positions - len(start))

    def apply(self, draft: Draft, scores: np.ndarray) -> np.ndarray:
        """The next token's scores, in the order of Transformers' logit processors."""
        forced = self._forced(draft)
        if forced:
            scores = np.full_like(scores, -np.inf)
            scores[list(forced)] = 0
            return scores
        penalty = self.decoding.repetition_penalty
        if penalty != 1:
            scores, repeats = scores.copy(), scores[draft.ids]
            with np.errstate(all="ignore"):  # An absurd penalty overflows.
                penalised = np.where(repeats < 0, repeats * penalty, repeats / penalty)
                scores[draft.ids] = np.nan_to_num(penalised.astype(scores.dtype))
        banned = self._banned(draft)
        if not len(banned):
            return scores
        allowed = scores.copy()
        allowed[banned] = -np.inf
        return allowed if allowed.max() > -np.inf else scores  # Some token must come.

    def extend(self, draft: Draft, token: int, logprob: float) -> Draft:
        is_eos, is_last = token in self.limits.eos_ids, len(draft.tokens) + 1 == self.most_tokens
        text, tail = ("", draft.tail) if is_eos else self._speller.add(draft.tail, token)
        reason = "stop" if tail.stopped else None
        if not reason and (is_eos or is_last):
            rest, stopped = self._speller.flush(tail)
            text += rest
            # An end-of-text token that was forced means that the text ran out of room.
            has_ended = is_eos and not self._forced(draft)
            reason = "stop" if stopped else "eos" if has_ended else "length"
        tokens = (*draft.tokens, Token(token, logprob, text, reason))
        return Draft(np.append(draft.ids, token), tokens, tail)

    def _forced(self, draft: Draft) -> Sequence[int]:
        if self.decoding.forced_last and len(draft.tokens) + 1 == self.most_tokens:
            return self.decoding.forced_last
        return self.decoding.forced_first if len(draft.ids) == 1 else ()

    def _banned(self, draft: Draft) -> np.ndarray:
        ids, size = draft.ids, self.decoding.no_repeat_ngram_size
        banned: List[int] = []
        if 0 < size <= len(ids):
            count = len(ids) - size + 1  # of earlier n-grams, and where the open one starts
            repeats = np.ones(count, bool)
            for offset in range(size - 1):
                repeats &= ids[offset : offset + count] == ids[count + offset]
            banned += ids[size - 1 :][repeats].tolist()
        for *opening, last in self.decoding.forbidden:
            if not opening or ids[-len(opening) :].tolist() == opening:
                banned.append(last)
        if len(draft.tokens) < self._least:
            banned += self.limits.eos_ids
        unknown = self.limits.undecodable_ids[: None if self.decoding.temperature else 0]
        return np.concatenate([np.array(banned, np.int64), unknown])
