"""Beam search for one request, with the same results as Transformers'."""

import math
import sys
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from podtune.generation.rules import Draft, Rules, Step, log_softmax
from podtune.generation.sampling import clamped_temperature, scored, top_ids, top_k_top_p
from podtune.generation.text import Token


class _Beam(NamedTuple):
    draft: Draft
    score: float  # The sum of its tokens' log-probabilities, after penalties.


class _Candidate(NamedTuple):
    parent: int
    token: int
    logprobs: np.ndarray  # Of every token that could follow the parent.
    score: float
    priority: float  # The score, with noise when sampling.


class BeamSearch:
    def __init__(self, rules: Rules, seed: Sequence[int]) -> None:
        self._rules, self._decoding = rules, rules.decoding
        self._random = np.random.default_rng(seed)
        self._running = [_Beam(rules.initial, 0.0)]
        self._finished: List[_Beam] = []  # Best first.
        self._returned = 0  # Tokens returned as final so far.

    def advance(self, logits: Sequence[np.ndarray]) -> Step:
        """Take a row of logits for each running beam, and choose the next beams."""
        width, parents = self._decoding.num_beams, self._running
        candidates = self._candidates(logits)
        self._running = []
        beams: List[Tuple[int, int]] = []
        for rank, (parent, token, logprobs, score, _) in enumerate(candidates):
            if len(beams) == width:
                break
            chosen = scored(token, logprobs, self._decoding.top_logprobs)
            beam = _Beam(self._rules.extend(parents[parent].draft, chosen), score)
            if not beam.draft.is_finished:
                self._running.append(beam)
                beams.append((parent, token))
            elif rank < width:  # Lower candidates only stand in for beams that have ended.
                self._finished.append(beam)
        self._finished = sorted(self._finished, key=self._rank_key, reverse=True)[:width]
        if self._is_over():
            self._running, beams = [], []
        return Step(self._common_prefix(), beams)

    def _candidates(self, logits: Sequence[np.ndarray]) -> List[_Candidate]:
        """Return enough candidates to fill the beams even if each of them ends, best first."""
        decoding, per_beam = self._decoding, max(2, 1 + len(self._rules.limits.eos_ids))
        count, candidates = per_beam * decoding.num_beams, []
        for parent, (beam, row) in enumerate(zip(self._running, logits)):
            logprobs = log_softmax(row)
            scores = self._rules.apply(beam.draft, logprobs)
            if decoding.temperature:
                scores = top_k_top_p(scores, decoding, per_beam).astype(float)
                scores /= clamped_temperature(decoding)
            if decoding.renormalize_logits:
                scores = log_softmax(scores)
            priorities = scores = scores + beam.score
            if decoding.temperature:  # With Gumbel noise, the best are a draw without replacement.
                priorities = scores - np.log(self._random.standard_exponential(len(scores)))
            ids = top_ids(priorities, count)
            columns = (values.tolist() for values in (ids, scores[ids], priorities[ids]))
            candidates += [_Candidate(parent, id, logprobs, *rest) for id, *rest in zip(*columns)]
        drawn = sorted(candidates, key=lambda candidate: -candidate.priority)[:count]
        return sorted(drawn, key=lambda candidate: -candidate.score)

    def _rank_key(self, beam: _Beam, length: Optional[int] = None) -> float:
        """Return a key that sorts as `score / length**length_penalty`, but cannot overflow."""
        bonus = self._decoding.length_penalty * math.log(length or len(beam.draft.tokens))
        return bonus - math.log(max(-beam.score, sys.float_info.min))

    def _is_over(self) -> bool:
        decoding = self._decoding
        if not self._running or len(self._finished) < decoding.num_beams:
            return not self._running
        if decoding.early_stopping is True:
            return True
        # Unless told "never", Transformers supposes that the best beam gains nothing by growing.
        may_grow = decoding.early_stopping == "never" and decoding.length_penalty > 0
        best_possible = self._rank_key(
            self._running[0], self._rules.max_tokens if may_grow else None
        )
        return best_possible <= self._rank_key(self._finished[-1])

    def _common_prefix(self) -> Sequence[Token]:
        """Return the new tokens that all beams which may still win have in common."""
        rivals = [
            beam.draft.tokens[self._returned :] for beam in self._running + self._finished[:1]
        ]
        common: List[Token] = []
        for first, *others in zip(*rivals):
            if any(token is not first for token in others):
                break
            common.append(first)
        self._returned += len(common)
        return common
