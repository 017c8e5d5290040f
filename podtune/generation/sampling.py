"""Choosing tokens from scores, without ever sorting the vocabulary."""

from typing import Sequence

import numpy as np

from podtune.generation.defaults import Decoding
from podtune.generation.rules import Rules, log_softmax
from podtune.generation.scheduler import Step

_BLOCK = 256


class Sampler:
    """Continues one prompt. It has its own random generator, so no neighbour can affect it."""

    def __init__(self, rules: Rules, seed: Sequence[int]) -> None:
        self._rules, self._draft = rules, rules.empty
        self._random = np.random.default_rng(seed)

    def advance(self, logits: Sequence[np.ndarray]) -> Step:
        rules, logprobs = self._rules, log_softmax(logits[0])
        scores = rules.apply(self._draft, logits[0])
        if rules.decoding.temperature:
            token = _draw(_weights(filtered(scores, rules.decoding), rules.decoding), self._random)
        else:
            token = int(scores.argmax())
        self._draft = draft = rules.extend(self._draft, token, float(logprobs[token]))
        return Step(draft.tokens[-1:], [] if draft.is_finished else [(0, token)])


def filtered(scores: np.ndarray, decoding: Decoding, at_least: int = 1) -> np.ndarray:
    """The scores, with minus infinity outside top-k and top-p."""
    if 0 < decoding.top_k < len(scores):
        scores = _only(scores, _leaders(scores, max(decoding.top_k, at_least)))
    if decoding.top_p < 1:
        kept = _nucleus(_weights(scores, decoding), decoding.top_p)
        scores = _only(scores, kept if len(kept) >= at_least else highest(scores, at_least))
    return scores


def temperature_of(decoding: Decoding) -> float:
    """Beyond these bounds, draws no longer change, and float32 overflows."""
    return min(max(decoding.temperature, 1e-30), 1e30)


def highest(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of up to `count` highest finite scores, best first, and ties in rising order."""
    places = _leaders(scores, count)
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def _leaders(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest finite scores, and of any that tie with the last."""
    peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), _BLOCK))
    # Each of the best `count` blocks holds a score that reaches this floor.
    places = np.flatnonzero(scores >= _floor(peaks, count))
    return places[scores[places] >= _floor(scores[places], count)]


def _floor(scores: np.ndarray, count: int) -> float:
    lowest = np.finfo(scores.dtype).min
    return max(lowest, np.partition(scores, -count)[-count]) if count <= len(scores) else lowest


def _only(scores: np.ndarray, ids: np.ndarray) -> np.ndarray:
    kept = np.full_like(scores, -np.inf)
    kept[ids] = scores[ids]
    return kept


def _weights(scores: np.ndarray, decoding: Decoding) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.exp((scores - scores.max()) / temperature_of(decoding))


def _nucleus(weights: np.ndarray, top_p: float) -> np.ndarray:
    """The fewest ids whose weights make up `top_p` of the sum."""
    total = float(weights.sum(dtype=np.float64))
    # The others together weigh less than what may be left out.
    ids = np.flatnonzero(weights >= min(1.0, (1 - top_p) * total / len(weights)))
    weights = weights[ids]
    falling = np.sort(weights)[::-1]
    count = min(len(ids), int(falling.cumsum(dtype=np.float64).searchsorted(top_p * total)) + 1)
    above, ties = ids[weights > falling[count - 1]], ids[weights == falling[count - 1]]
    return np.concatenate([above, ties[: count - len(above)]])


def _draw(weights: np.ndarray, random: np.random.Generator) -> int:
    """A race between blocks of ids, and then one within the winner.

    A runner keeps its luck whatever the others weigh, so the rounding of another layout hardly
    ever changes the winner. It would shift every boundary of a cumulative sum.
    """
    blocks = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    start = _BLOCK * int((blocks / random.standard_exponential(len(blocks))).argmax())
    within = weights[start : start + _BLOCK]
    return start + int((within / random.standard_exponential(_BLOCK)[: len(within)]).argmax())
