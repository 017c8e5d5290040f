"""Batches of preference data, in which both answers to a prompt lie in the same row."""

import math
from typing import Dict, List, NamedTuple

import numpy as np

from podtune.data.batches import Batch, fill_rows, pack
from podtune.data.corpus import Corpus

_ROW_MULTIPLE = 16
_CPU_TOKENS = 256  # Enough for its products to run at full speed.


class Pairs(NamedTuple):
    """In each row, pair k has the segments 2k + 1, which is chosen, and 2k + 2."""

    batch: Batch
    numbers: np.ndarray  # For each row and k, the pair's number in the corpus, or -1.


class PairBatches:
    """Every pair once an epoch, reshuffled for each. A resumed run relies on that order."""

    def __init__(self, corpus: Corpus, *, batch_size: int, row_length: int, seed: int) -> None:
        self._corpus, self._size, self._seed = corpus, batch_size, seed
        self._lengths = _lengths(corpus)
        self._epoch, self._order = 0, self._shuffle(0)
        self.pairs, self.row_length = len(self._lengths), row_length
        self.steps_per_epoch = math.ceil(self.pairs / batch_size)

    def sizes(self, is_on_cpu: bool) -> Dict[str, int]:
        """Return the rows of an average step, and on a CPU those of a micro-batch.

        Steps differ in their rows, so a large micro-batch would often be mostly padding.
        """
        rows = math.ceil(min(self._size, self.pairs) * self._lengths.mean() / self.row_length)
        few = {"micro_batch_size": math.ceil(_CPU_TOKENS / self.row_length)} if is_on_cpu else {}
        return {"batch_size": rows, **few}

    def numbers_at(self, step: int) -> np.ndarray:
        """Return the pairs of a step, counted from 1. The last step of an epoch may have fewer."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._shuffle(epoch)
        return self._order[number * self._size : (number + 1) * self._size]

    def at(self, step: int) -> Batch:
        return self.filled(self.rows_of(self.numbers_at(step))).batch

    def rows_of(self, numbers: np.ndarray) -> List[np.ndarray]:
        """Pack these pairs, each into the fullest row that has room."""
        layout = pack(self._lengths[numbers], self.row_length)
        return [numbers[layout[row]] for row in range(len(layout))]

    def filled(self, rows: List[np.ndarray]) -> Pairs:
        numbers = np.full((len(rows), max(map(len, rows))), -1)
        for places, row in zip(numbers, rows):
            places[: len(row)] = row
        examples = [(2 * row[:, None] + [0, 1]).ravel() for row in rows]
        return Pairs(fill_rows(self._corpus, examples, (len(rows), self.row_length)), numbers)

    def _shuffle(self, epoch: int) -> np.ndarray:
        return np.random.RandomState([self._seed, epoch]).permutation(len(self._lengths))


def row_length(corpora: List[Corpus], pieces: int) -> int:
    """Return the shortest row that holds any one pair, and that divides into `pieces`."""
    unit = int(np.lcm(_ROW_MULTIPLE, pieces))
    return math.ceil(max(_lengths(corpus).max() for corpus in corpora) / unit) * unit


def _lengths(corpus: Corpus) -> np.ndarray:
    return corpus.lengths.reshape(-1, 2).sum(1)
