"""The batch of each step, as a function of the data, the seed and the step's number."""

import math
from typing import List, NamedTuple, Sequence

import numpy as np

from podtune.data.packing import pack

UNSUPERVISED = -1


class Example(NamedTuple):
    """Tokens that fit one row, and for each the token to predict there or `UNSUPERVISED`."""

    tokens: np.ndarray
    labels: np.ndarray


class Batch(NamedTuple):
    """Packed rows, as int32 arrays of shape (rows, sequence_length). Padding ends a row."""

    tokens: np.ndarray  # Padding is 0.
    labels: np.ndarray  # The token to predict at this place, or UNSUPERVISED.
    positions: np.ndarray  # From 0 in each example. Padding is 0.
    segments: np.ndarray  # 1, 2, ... for the examples of a row. Padding is 0.


class Batches:
    """Every example once an epoch, in an order that is drawn afresh each time."""

    def __init__(
        self, examples: Sequence[Example], *, batch_size: int, sequence_length: int, seed: int
    ) -> None:
        self._examples = examples
        self._shape = (batch_size, sequence_length)
        self._seed = seed
        self._lengths = np.array([len(example.tokens) for example in examples])
        self._layout = pack(self._lengths, sequence_length)
        self._epoch = 0
        self._epoch_rows = self._shuffle(0)
        self.rows = len(self._layout)
        self.steps_per_epoch = math.ceil(self.rows / batch_size)

    def at(self, step: int) -> Batch:
        """The batch of a step, counted from 1. Empty rows pad the last batch of an epoch."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._epoch_rows = epoch, self._shuffle(epoch)
        size = self._shape[0]
        return self._fill(self._epoch_rows[number * size : (number + 1) * size])

    def _shuffle(self, epoch: int) -> List[np.ndarray]:
        # Examples of equal length trade places, so rows change but their number does not.
        # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
        random = np.random.RandomState([self._seed, epoch])
        ties = random.permutation(len(self._lengths))
        occupant = np.empty_like(ties)
        occupant[np.argsort(self._lengths, kind="stable")] = np.lexsort((ties, self._lengths))
        return [occupant[self._layout[row]] for row in random.permutation(len(self._layout))]

    def _fill(self, rows: Sequence[np.ndarray]) -> Batch:
        batch = Batch(*(np.zeros(self._shape, np.int32) for _ in Batch._fields))
        batch.labels[:] = UNSUPERVISED
        for row, indices in enumerate(rows):
            end = 0
            for segment, index in enumerate(indices, start=1):
                tokens, labels = self._examples[index]
                start, end = end, end + len(tokens)
                batch.tokens[row, start:end] = tokens
                batch.labels[row, start:end] = labels
                batch.positions[row, start:end] = np.arange(len(tokens))
                batch.segments[row, start:end] = segment
        return batch
