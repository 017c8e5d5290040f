"""Choosing each next token from the model's logits, by the rules of Transformers."""

import math
from typing import NamedTuple, Optional, Sequence, Tuple

import numpy as np

from podtune.errors import RunError
from podtune.settings import DecodingSettings


class Token(NamedTuple):
    id: int
    logprob: float  # The model's own, before any penalty, temperature or filter.
    finish_reason: Optional[str]  # "eos" or "length" on the last token of a continuation.


class Limits(NamedTuple):
    """What the model and its tokenizer allow."""

    max_positions: int
    eos_ids: Sequence[int]
    decodable_ids: np.ndarray


class Sampler:
    """Continues one prompt. It has its own random generator, so no neighbour can affect it."""

    def __init__(
        self, prompt: Sequence[int], settings: DecodingSettings, limits: Limits, seed: Sequence[int]
    ) -> None:
        self._settings = settings
        self._limits = limits
        self._random = np.random.default_rng(seed)
        self._seen = set(prompt)
        self._count = 0
        self._max_count = min(settings.max_new_tokens, limits.max_positions - len(prompt))

    def choose(self, logits: np.ndarray) -> Token:
        best = int(logits.argmax())  # NaN counts as the largest.
        peak = float(logits[best])
        if not math.isfinite(peak):
            raise RunError(
                "The model's logits are not finite. Try --precision float32; if they still are "
                "not, its weights are damaged."
            )
        scores = self._penalise(logits)
        if self._settings.temperature > 0:
            ids, probabilities = self._distribution(scores)
            token = int(self._random.choice(ids, p=probabilities))
        else:
            token = best if scores is logits else int(scores.argmax())

        self._seen.add(token)
        self._count += 1
        logprob = float(logits[token]) - peak - math.log(np.exp(logits - peak).sum())
        return Token(token, logprob, self._finish_reason(token))

    def _finish_reason(self, token: int) -> Optional[str]:
        if token in self._limits.eos_ids:
            return "eos"
        return "length" if self._count == self._max_count else None

    def _penalise(self, logits: np.ndarray) -> np.ndarray:
        penalty = self._settings.repetition_penalty
        must_go_on = self._count < self._settings.min_new_tokens
        if penalty == 1 and not must_go_on:
            return logits
        scores = logits.copy()
        if penalty != 1:
            seen = list(self._seen)
            repeats = scores[seen]
            scores[seen] = np.where(repeats < 0, repeats * penalty, repeats / penalty)
        if must_go_on:
            scores[list(self._limits.eos_ids)] = -np.inf
        return scores

    def _distribution(self, scores: np.ndarray) -> Tuple[np.ndarray, np.ndarray]:
        """The ids that may be drawn, in rising order, and their probabilities."""
        top_k, top_p = self._settings.top_k, self._settings.top_p
        ids = self._limits.decodable_ids
        scores = scores[ids]
        if 0 < top_k < len(ids):
            kept = scores >= np.partition(scores, -top_k)[-top_k]
            ids, scores = ids[kept], scores[kept]
        weights = np.exp((scores - scores.max()).astype(np.float64) / self._settings.temperature)
        if top_p < 1:
            kept = _nucleus(weights, top_p)
            ids, weights = ids[kept], weights[kept]
        return ids, weights / weights.sum()


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """Marks the fewest weights that make up `top_p` of the sum."""
    falling = np.sort(weights)[::-1]
    totals = falling.cumsum()
    count = int(totals.searchsorted(top_p * totals[-1])) + 1
    kept = weights > falling[count - 1]
    ties = np.flatnonzero(weights == falling[count - 1])
    kept[ties[: count - kept.sum()]] = True
    return kept
