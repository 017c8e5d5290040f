"""Penalties, bans and stopping conditions, which sampling and beam search share."""

import math
from dataclasses import dataclass
from typing import List, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np

from podtune.errors import ConstraintError, RunError
from podtune.generation.grammar import Grammar
from podtune.generation.text import Detokenizer, Tail, Token
from podtune.settings import DEFAULT_NEW_TOKENS


@dataclass(frozen=True)
class Decoding:
    """A request's decoding options, with the model's defaults filled in."""

    max_new_tokens: Optional[int] = None
    min_new_tokens: Optional[int] = None
    #: These count the decoder's prompt too, and apply only where the two above are None.
    max_length: Optional[int] = None
    min_length: int = 0
    stop: Tuple[str, ...] = ()
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Tuple[Tuple[int, float], ...] = ()
    grammar: Optional[Grammar] = None
    top_logprobs: int = 0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: Union[bool, str] = False  # A generation config may also say "never".
    renormalize_logits: bool = False
    forced_first: Tuple[int, ...] = ()
    forced_last: Tuple[int, ...] = ()
    #: Token sequences that may never be completed.
    forbidden: Tuple[Tuple[int, ...], ...] = ()


class Limits(NamedTuple):
    """What the model and its tokenizer allow."""

    capacity: int  # The most tokens in a sequence, with its prompt.
    eos_ids: Sequence[int]
    undecodable_ids: np.ndarray


class Draft(NamedTuple):
    """One sequence so far. It is immutable, so beams can share it."""

    ids: np.ndarray  # The decoder's prompt, and then the new tokens.
    tokens: Tuple[Token, ...]
    tail: Tail
    grammar: Optional[Grammar] = None

    @property
    def is_finished(self) -> bool:
        return self.tokens[-1].finish_reason is not None


class Step(NamedTuple):
    """What a sampler or a beam search makes of one step's logits."""

    #: Tokens that are now certain to be in the result.
    final: Sequence[Token]
    #: For each sequence that goes on, the row of logits that it came from and its new token.
    beams: Sequence[Tuple[int, int]]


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
    """One request's rules. `start` is its prompt, or an encoder-decoder's start token.

    The new text continues that of `start`, unless it `is_reply` and so begins a text of its own.
    """

    def __init__(
        self,
        start: Sequence[int],
        decoding: Decoding,
        limits: Limits,
        detokenizer: Detokenizer,
        is_reply: bool = False,
    ) -> None:
        self.decoding, self.limits, self._detokenizer = decoding, limits, detokenizer
        tail = detokenizer.tail_of(() if is_reply else start)
        self.initial = Draft(np.array(start), (), tail, decoding.grammar)
        least, most = decoding.min_new_tokens, decoding.max_new_tokens
        self._min_tokens = decoding.min_length - len(start) if least is None else least
        if most is None:
            limit = decoding.max_length
            most = max(least or 0, limit - len(start) if limit else DEFAULT_NEW_TOKENS)
        self.max_tokens = min(most, limits.capacity - len(start))
        self.longest = len(start) + self.max_tokens

    def apply(self, draft: Draft, scores: np.ndarray) -> np.ndarray:
        """Return the scores after penalties and bans, applied in Transformers' order."""
        forced = self._forced(draft)
        if forced:
            scores = np.full_like(scores, -np.inf)
            scores[list(forced)] = 0
            return scores
        scores, penalty = self._shifted(draft, scores), self.decoding.repetition_penalty
        if penalty != 1:
            scores, repeats = scores.copy(), scores[draft.ids]
            with np.errstate(all="ignore"):  # An absurd penalty overflows.
                penalised = np.where(repeats < 0, repeats * penalty, repeats / penalty)
                scores[draft.ids] = np.nan_to_num(penalised.astype(scores.dtype))
        scores = _without(scores, self.limits.undecodable_ids)
        if draft.grammar:  # Unlike a ban, this is never lifted.
            scores = np.where(draft.grammar.allowed(len(scores)), scores, -np.inf)
            if scores.max() == -np.inf:
                raise ConstraintError("The constraint allows no token of this model at this point.")
        return _without(scores, self._banned(draft))

    def extend(self, draft: Draft, scored: Token) -> Draft:
        """Append a token, with its text and, if it is the last, the reason why."""
        token = scored.id
        is_eos, is_last = token in self.limits.eos_ids, len(draft.tokens) + 1 == self.max_tokens
        text, tail = ("", draft.tail) if is_eos else self._detokenizer.add(draft.tail, token)
        reason = "stop" if tail.stopped else None
        if not reason and (is_eos or is_last):
            rest, stopped = self._detokenizer.flush(tail)
            text += rest
            # An end-of-text token that was forced means that the text ran out of room.
            has_ended = is_eos and not self._forced(draft)
            reason = "stop" if stopped else "eos" if has_ended else "length"
        tokens, grammar = (*draft.tokens, scored._replace(text=text, finish_reason=reason)), None
        if draft.grammar and not reason:
            grammar = draft.grammar if self._forced(draft) else draft.grammar.after(token)
        return Draft(np.append(draft.ids, token), tokens, tail, grammar)

    def _shifted(self, draft: Draft, scores: np.ndarray) -> np.ndarray:
        """Add the biases, and OpenAI's two penalties, which count only the new tokens."""
        decoding = self.decoding
        if not (decoding.logit_bias or decoding.presence_penalty or decoding.frequency_penalty):
            return scores
        shifts = np.zeros(len(scores))
        for token, bias in decoding.logit_bias:
            shifts[token] = bias
        ids, counts = np.unique(draft.ids[len(self.initial.ids) :], return_counts=True)
        with np.errstate(over="ignore"):  # An absurd penalty overflows.
            shifts[ids] -= decoding.presence_penalty + decoding.frequency_penalty * counts
            return np.nan_to_num((scores + shifts).astype(scores.dtype))

    def _forced(self, draft: Draft) -> Sequence[int]:
        if self.decoding.forced_last and len(draft.tokens) + 1 == self.max_tokens:
            return self.decoding.forced_last
        return self.decoding.forced_first if len(draft.ids) == 1 else ()

    def _banned(self, draft: Draft) -> np.ndarray:
        ids, size = draft.ids, self.decoding.no_repeat_ngram_size
        banned: List[int] = []
        if 0 < size <= len(ids):
            count = len(ids) - size + 1  # Earlier n-grams. The unfinished one starts here.
            repeats = np.ones(count, bool)
            for offset in range(size - 1):
                repeats &= ids[offset : offset + count] == ids[count + offset]
            banned += ids[size - 1 :][repeats].tolist()
        for *prefix, last in self.decoding.forbidden:
            if not prefix or ids[-len(prefix) :].tolist() == prefix:
                banned.append(last)
        if len(draft.tokens) < self._min_tokens:
            banned += self.limits.eos_ids
        return np.array(banned, np.int64)


def _without(scores: np.ndarray, banned: np.ndarray) -> np.ndarray:
    if not len(banned):
        return scores
    allowed = scores.copy()
    allowed[banned] = -np.inf
    return allowed if allowed.max() > -np.inf else scores  # Never ban every token.
