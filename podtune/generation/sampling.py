"""Greedy decoding and sampling, without ever sorting the whole vocabulary."""

from typing import Sequence

import numpy as np

from podtune.generation.rules import Decoding, Rules, Step, log_softmax
from podtune.generation.text import Token

_BLOCK = 256


class Sampler:
    """Chooses one request's tokens, with a random generator that no other request shares."""

    def __init__(self, rules: Rules, seed: Sequence[int]) -> None:
        self._rules, self._draft = rules, rules.initial
        self._random = np.random.default_rng(seed)

    def advance(self, logits: Sequence[np.ndarray]) -> Step:
        rules, logprobs = self._rules, log_softmax(logits[0])
        scores = rules.apply(self._draft, logits[0])
        if rules.decoding.temperature:
            token = _draw(
                _weights(top_k_top_p(scores, rules.decoding), rules.decoding), self._random
            )
        else:
            token = int(scores.argmax())
        chosen = scored(token, logprobs, rules.decoding.top_logprobs)
        self._draft = draft = rules.extend(self._draft, chosen)
        return Step(draft.tokens[-1:], [] if draft.is_finished else [(0, token)])


def scored(token: int, logprobs: np.ndarray, alternatives: int) -> Token:
    """Return a token with its log-probability and so many alternatives, but no text yet."""
    likeliest = top_ids(logprobs, alternatives).tolist() if alternatives else []
    pairs = tuple((other, float(logprobs[other])) for other in likeliest)
    return Token(token, float(logprobs[token]), "", None, pairs)


def top_k_top_p(scores: np.ndarray, decoding: Decoding, at_least: int = 1) -> np.ndarray:
    """Return the scores, with minus infinity outside top-k and top-p."""
    if 0 < decoding.top_k < len(scores):
        scores = _keep_only(scores, _top_with_ties(scores, max(decoding.top_k, at_least)))
    if decoding.top_p < 1:
        kept = _nucleus(_weights(scores, decoding), decoding.top_p)
        scores = _keep_only(scores, kept if len(kept) >= at_least else top_ids(scores, at_least))
    return scores


def clamped_temperature(decoding: Decoding) -> float:
    """Clamp the temperature to where draws no longer change, short of float32's overflow."""
    return min(max(decoding.temperature, 1e-30), 1e30)


def top_ids(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the ids of up to `count` highest finite scores, best first, and ties by id."""
    ids = _top_with_ties(scores, count)
    return ids[np.argsort(-scores[ids], kind="stable")[:count]]


def _top_with_ties(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the ids of the `count` highest finite scores, and of any that tie with the last."""
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK))
    # Each of the best `count` blocks holds a score at least this high.
    ids = np.flatnonzero(scores >= _kth_largest(peaks, count))
    return ids[scores[ids] >= _kth_largest(scores[ids], count)]


def _kth_largest(scores: np.ndarray, count: int) -> float:
    lowest = np.finfo(scores.dtype).min
    return max(lowest, np.partition(scores, -count)[-count]) if count <= len(scores) else lowest


def _keep_only(scores: np.ndarray, ids: np.ndarray) -> np.ndarray:
    kept = np.full_like(scores, -np.inf)
    kept[ids] = scores[ids]
    return kept


def _weights(scores: np.ndarray, decoding: Decoding) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp((scores - scores.max()) / clamped_temperature(decoding))


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """Return the fewest ids whose weights make up `top_p` of the sum."""
    total = float(weights.sum(dtype=np.float64))
    # The others together weigh less than what may be left out.
    ids = np.flatnonzero(weights >= min(1.0, (1 - top_p) * total / len(weights)))
    weights = weights[ids]
    falling = np.sort(weights)[::-1]
    count = min(len(ids), int(falling.cumsum(dtype=np.float64).searchsorted(top_p * total)) + 1)
    above, ties = ids[weights > falling[count - 1]], ids[weights == falling[count - 1]]
    return np.concatenate([above, ties[: count - len(above)]])


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    """Sample an id by exponential races: first a block of ids, and then an id within it.

    An id's noise does not depend on the other weights, so another layout's rounding hardly ever
    changes the draw. With a cumulative sum, it would shift every boundary.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    start = _BLOCK * int((blocks / random.standard_exponential(len(blocks))).argmax())
    within = weights[start : start + _BLOCK]
    return start + int((within / random.standard_exponential(_BLOCK)[: len(within)]).argmax())
