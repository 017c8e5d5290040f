"""The batch of each step, as a function of the data, the seed and the step's number."""

import math
from typing import Iterator, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np

from podtune.data.corpus import UNSUPERVISED, Corpus, Example
from podtune.data.packing import pack, permutation

Examples = Union[Corpus, Sequence[Example]]


class Batch(NamedTuple):
    """Packed rows, as int32 arrays of shape (rows, sequence_length). Padding ends a row."""

    tokens: np.ndarray  # Padding is 0.
    labels: np.ndarray  # The token to predict at this place, or UNSUPERVISED.
    positions: np.ndarray  # From 0 in each example. Padding is 0.
    segments: np.ndarray  # 1, 2, ... for the examples of a row. Padding is 0.
    # What an encoder reads. An example has the same segment on both sides.
    source_tokens: Optional[np.ndarray] = None
    source_positions: Optional[np.ndarray] = None
    source_segments: Optional[np.ndarray] = None


class Batches:
    """Every example once an epoch, in an order that is drawn afresh each time.

    A resumed run relies on that order, so it must not change.
    """

    def __init__(
        self, examples: Examples, *, batch_size: int, sequence_length: int, seed: int
    ) -> None:
        self._examples = examples
        self._shape = (batch_size, sequence_length)
        self._seed = seed
        self._lengths = _lengths(examples)
        self._layout = pack(self._lengths, sequence_length)
        self._epoch = 0
        self._occupants, self._row_order = self._shuffle(0)
        self.rows = len(self._layout)
        self.steps_per_epoch = math.ceil(self.rows / batch_size)

    def at(self, step: int) -> Batch:
        """The batch of a step, counted from 1. Empty rows pad the last batch of an epoch."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, (self._occupants, self._row_order) = epoch, self._shuffle(epoch)
        size = self._shape[0]
        rows = self._row_order[number * size : (number + 1) * size]
        return _fill(self._examples, [self._occupants[self._layout[r]] for r in rows], self._shape)

    def _shuffle(self, epoch: int) -> Tuple[np.ndarray, np.ndarray]:
        # Examples of equal length trade places, so rows change but their number does not.
        # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
        random = np.random.RandomState([self._seed, epoch])
        ties = permutation(random, len(self._lengths))
        shuffled = np.lexsort((ties, self._lengths)).astype(np.int32)
        occupants = np.empty_like(ties)
        occupants[np.argsort(self._lengths, kind="stable")] = shuffled
        return occupants, permutation(random, len(self._layout))


class EvaluationBatches:
    """Every example once. Each batch comes with the record of each place, or -1 for padding."""

    def __init__(self, corpus: Corpus, *, batch_size: int) -> None:
        self._corpus = corpus
        self._shape = (batch_size, corpus.sequence_length)
        self._layout = pack(corpus.lengths, corpus.sequence_length)

    def __len__(self) -> int:
        return math.ceil(len(self._layout) / self._shape[0])

    def __iter__(self) -> Iterator[Tuple[Batch, np.ndarray]]:
        size, count = self._shape[0], len(self._layout)
        for start in range(0, count, size):
            rows = [self._layout[row] for row in range(start, min(start + size, count))]
            batch = _fill(self._corpus, rows, self._shape)
            records = np.full(self._shape, -1, np.int64)
            for row, indices in enumerate(rows):
                by_segment = np.concatenate([[-1], self._corpus.record_numbers[indices]])
                records[row] = by_segment[batch.segments[row]]
            yield batch, records


def _lengths(examples: Examples) -> np.ndarray:
    if isinstance(examples, Corpus):
        return examples.lengths
    return np.array([max(len(side) for side in each if side is not None) for each in examples])


def _fill(examples: Examples, rows: Sequence[np.ndarray], shape: Tuple[int, int]) -> Batch:
    chosen = [[examples[index] for index in row] for row in rows]
    labels = np.full(shape, UNSUPERVISED, np.int32)
    for row, some in zip(labels, chosen):
        packed = np.concatenate([example.labels for example in some])
        row[: len(packed)] = packed
    tokens, positions, segments = _side([[each.tokens for each in row] for row in chosen], shape)
    sources = [[each.source for each in row if each.source is not None] for row in chosen]
    return Batch(
        tokens, labels, positions, segments, *(_side(sources, shape) if sources[0] else ())
    )


def _side(rows: Sequence[Sequence[np.ndarray]], shape: Tuple[int, int]) -> np.ndarray:
    """Tokens, positions and segments."""
    side = np.zeros((3, *shape), np.int32)
    tokens, positions, segments = side
    for row, pieces in enumerate(rows):
        end = 0
        for segment, piece in enumerate(pieces, start=1):
            start, end = end, end + len(piece)
            tokens[row, start:end] = piece
            positions[row, start:end] = np.arange(len(piece))
            segments[row, start:end] = segment
    return side
