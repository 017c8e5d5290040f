"""Sum the scores of single tokens into those of a data set."""

import math
import sys
from typing import Any, Callable, Protocol, Tuple

import numpy as np

from podtune.data.batches import Batch, EvaluationBatches
from podtune.data.corpus import Corpus
from podtune.progress import Progress
from podtune.results import Evaluation

_LARGEST_EXPONENT = math.log(sys.float_info.max)


class _Program(Protocol):
    def score(self, batch: Batch) -> Tuple[np.ndarray, np.ndarray]: ...


class Evaluator:
    """Packs a corpus once, to score it any number of times."""

    def __init__(self, corpus: Corpus, batch_size: int) -> None:
        self._corpus = corpus
        self._batches = EvaluationBatches(corpus, batch_size=batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def score(self, program: _Program, after_batch: Callable[[int], Any]) -> Evaluation:
        """Score every batch, calling `after_batch` with the number done."""
        total, tokens = 0.0, 0
        is_missed = np.zeros(int(self._corpus.record_numbers.max()) + 1, bool)
        for done, (batch, records) in enumerate(self._batches, 1):
            losses, hits = program.score(batch)
            supervised = batch.labels >= 0
            total += float(losses[supervised].sum(dtype=np.float64))
            tokens += int(supervised.sum())
            is_missed[records[supervised & ~hits]] = True
            after_batch(done)
        loss, examples = total / tokens, self._corpus.records
        perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
        matches = examples - int(is_missed.sum())
        return Evaluation(examples, tokens, loss, perplexity, matches / examples)

    def score_with_progress(self, program: _Program, lines: int = 0) -> Evaluation:
        with Progress("Scoring batch", len(self), lines=lines) as progress:
            return self.score(program, progress.show)
