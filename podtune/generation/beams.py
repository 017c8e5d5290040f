"""Beam search for one prompt, with the outcome that Transformers' has."""

import math
import sys
from typing import List, NamedTuple, Optional, Sequence, Tuple

import numpy as np

from podtune.generation.rules import Draft, Rules, Token, log_softmax
from podtune.generation.sampling import filtered, highest, temperature_of
from podtune.generation.scheduler import Step


class _Beam(NamedTuple):
    draft: Draft
    score: float  # The sum of its tokens' log-probabilities, as the rules left them.


class _Candidate(NamedTuple):
    parent: int
    token: int
    logprob: float
    score: float
    priority: float  # The score, with noise when sampling.


class BeamSearch:
    def __init__(self, rules: Rules, seed: Sequence[int]) -> None:
        self._rules, self._decoding = rules, rules.decoding
        self._random = np.random.default_rng(seed)
        self._running = [_Beam(rules.empty, 0.0)]
        self._finished: List[_Beam] = []  # best first
        self._settled = 0

    def advance(self, logits: Sequence[np.ndarray]) -> Step:
        """`logits` has a row for each move of the last step."""
        width, parents = self._decoding.num_beams, self._running
        candidates = self._candidates(logits)
        self._running = []
        moves: List[Tuple[int, int]] = []
        for rank, (parent, token, logprob, score, _) in enumerate(candidates):
            if len(moves) == width:
                break
            beam = _Beam(self._rules.extend(parents[parent].draft, token, logprob), score)
            if not beam.draft.is_finished:
                self._running.append(beam)
                moves.append((parent, token))
            elif rank < width:  # Those further down are only spares for the ones that go on.
                self._finished.append(beam)
        self._finished = sorted(self._finished, key=self._merit, reverse=True)[:width]
        if self._is_over():
            self._running, moves = [], []
        return Step(self._settle(), moves)

    def _candidates(self, logits: Sequence[np.ndarray]) -> List[_Candidate]:
        """The best first. There are enough to fill the beams even if each of them could end."""
        decoding, per_beam = self._decoding, max(2, 1 + len(self._rules.limits.eos_ids))
        count, candidates = per_beam * decoding.num_beams, []
        for parent, (beam, row) in enumerate(zip(self._running, logits)):
            logprobs = log_softmax(row)
            scores = self._rules.apply(beam.draft, logprobs)
            if decoding.temperature:
                scores = filtered(scores, decoding, per_beam).astype(float)
                scores /= temperature_of(decoding)
            if decoding.renormalize_logits:
                scores = log_softmax(scores)
            priorities = scores = scores + beam.score
            if decoding.temperature:  # With Gumbel noise, the best are a draw without replacement.
                priorities = scores - np.log(self._random.standard_exponential(len(scores)))
            ids = highest(priorities, count)
            columns = (
                values.tolist() for values in (ids, logprobs[ids], scores[ids], priorities[ids])
            )
            candidates += [_Candidate(parent, *values) for values in zip(*columns)]
        drawn = sorted(candidates, key=lambda candidate: -candidate.priority)[:count]
        return sorted(drawn, key=lambda candidate: -candidate.score)

    def _merit(self, beam: _Beam, length: Optional[int] = None) -> float:
        """Orders beams as `score / length**length_penalty` does, but cannot overflow."""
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
        hope = self._merit(self._running[0], self._rules.most_tokens if may_grow else None)
        return hope <= self._merit(self._finished[-1])

    def _settle(self) -> Sequence[Token]:
        """The further tokens that every possible winner starts with."""
        rivals = [beam.draft.tokens[self._settled :] for beam in self._running + self._finished[:1]]
        agreed: List[Token] = []
        for first, *others in zip(*rivals):
            if any(token is not first for token in others):
                break
            agreed.append(first)
        self._settled += len(agreed)
        return agreed
