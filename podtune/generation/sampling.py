"""Choosing tokens from scores, without ever sorting the vocabulary."""

from typing import Sequence

import numpy as np

from podtune.generation.defaults import Decoding
from podtune.generation.rules import Rules, log_softmax
from podtune.generation.scheduler import Step

_BLOCK = 256
_COLDEST = 1e-30  # Any colder, and scores overflow. Draws are long since greedy.


class Sampler:
    """Continues one prompt. It has its own random generator, so no neighbour can affect it."""

    def __init__(self, rules: Rules, seed: Sequence[int]) -> None:
        self._rules, self._draft = rules, rules.empty
        self._random = np.random.default_rng(seed)

    def advance(self, logits: Sequence[np.ndarray]) -> Step:
        rules, logprobs = self._rules, log_softmax(logits[0])
        scores = rules.apply(self._draft, logits[0])
        if rules.decoding.temperature:
            scores = perturbed(filtered(scores, rules.decoding), self._random)
        token = int(scores.argmax())
        self._draft = draft = rules.extend(self._draft, token, float(logprobs[token]))
        return Step(draft.tokens[-1:], [] if draft.is_finished else [(0, token)])


def filtered(scores: np.ndarray, decoding: Decoding, at_least: int = 1) -> np.ndarray:
    """Scores over the temperature, and minus infinity outside top-k and top-p."""
    tempered = scores.astype(np.float64) / max(decoding.temperature, _COLDEST)
    if 0 < decoding.top_k < len(scores):
        tempered[scores < scores[highest(scores, max(decoding.top_k, at_least))[-1]]] = -np.inf
    if decoding.top_p == 1:
        return tempered
    kept = _nucleus(tempered, decoding.top_p)
    if len(kept) < at_least:
        kept = highest(tempered, at_least)
    result = np.full_like(tempered, -np.inf)
    result[kept] = tempered[kept]
    return result


def perturbed(scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Scores plus Gumbel noise, whose order is then a draw from their softmax without replacement.

    A token keeps its noise whatever the others score, so the rounding of another batch size
    hardly ever changes the winner. It would shift every boundary of a cumulative sum.
    """
    return scores - np.log(random.standard_exponential(len(scores)))


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of up to `count` highest finite scores, best first, and ties in rising order."""
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK))
    # Each of the best `count` blocks holds a score that reaches the floor.
    sample = peaks if count <= len(peaks) else scores
    floor = np.partition(sample, -count)[-count] if count <= len(sample) else -np.inf
    places = np.flatnonzero(scores >= floor if floor > -np.inf else scores > floor)
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def _nucleus(scores: np.ndarray, top_p: float) -> np.ndarray:
    """The fewest ids whose probabilities make up `top_p`."""
    weights = np.exp(scores - scores.max())
    total = weights.sum()
    # The others together weigh less than what may be left out.
    ids = np.flatnonzero(weights >= min(1.0, (1 - top_p) * total / len(weights)))
    weights = weights[ids]
    falling = np.sort(weights)[::-1]
    count = min(len(ids), int(falling.cumsum().searchsorted(top_p * total)) + 1)
    above, ties = ids[weights > falling[count - 1]], ids[weights == falling[count - 1]]
    return np.concatenate([above, ties[: count - len(above)]])
