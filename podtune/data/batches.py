"""Pack examples into rows, and choose each step's batch from the seed and the step number."""

import math
from array import array
from bisect import bisect_left, insort
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Tuple, Union

import numpy as np

from podtune.data.corpus import UNSUPERVISED, Corpus, Example

Examples = Union[Corpus, Sequence[Example]]
_AT_ONCE = 2**14


class Batch(NamedTuple):
    """Packed rows, as int32 arrays of shape (rows, sequence_length). Padding ends a row."""

    tokens: np.ndarray  # Padding is 0.
    labels: np.ndarray  # The token to predict at this position, or UNSUPERVISED.
    positions: np.ndarray  # From 0 in each example. Padding is 0.
    segments: np.ndarray  # 1, 2, ... for the examples of a row. Padding is 0.
    # What an encoder reads. An example has the same segment on both sides.
    source_tokens: Optional[np.ndarray] = None
    source_positions: Optional[np.ndarray] = None
    source_segments: Optional[np.ndarray] = None


class Batches:
    """Training batches: every example once an epoch, reshuffled for each epoch.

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
        self.rows, self.row_length = len(self._layout), sequence_length
        self.steps_per_epoch = math.ceil(self.rows / batch_size)

    def at(self, step: int) -> Batch:
        """Return the batch of a step, counted from 1. Empty rows pad the last batch of an epoch."""
        epoch, number = divmod(step - 1, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, (self._occupants, self._row_order) = epoch, self._shuffle(epoch)
        size = self._shape[0]
        rows = self._row_order[number * size : (number + 1) * size]
        return fill_rows(
            self._examples, [self._occupants[self._layout[r]] for r in rows], self._shape
        )

    def _shuffle(self, epoch: int) -> Tuple[np.ndarray, np.ndarray]:
        """Return the example that takes each one's slot in the layout, and the order of rows."""
        # Examples of equal length trade places, so rows change but their number does not.
        # RandomState, unlike Generator, promises the same numbers in every version of NumPy.
        random = np.random.RandomState([self._seed, epoch])
        ties = _permutation(random, len(self._lengths))
        shuffled = np.lexsort((ties, self._lengths)).astype(np.int32)
        occupants = np.empty_like(ties)
        occupants[np.argsort(self._lengths, kind="stable")] = shuffled
        return occupants, _permutation(random, len(self._layout))


class EvaluationBatches:
    """Every example once. Each batch comes with its tokens' record numbers, or -1 for padding."""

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
            batch = fill_rows(self._corpus, rows, self._shape)
            records = np.full(self._shape, -1, np.int64)
            for row, indices in enumerate(rows):
                by_segment = np.concatenate([[-1], self._corpus.record_numbers[indices]])
                records[row] = by_segment[batch.segments[row]]
            yield batch, records


def _lengths(examples: Examples) -> np.ndarray:
    if isinstance(examples, Corpus):
        return examples.lengths
    return np.array([max(len(part) for part in each if part is not None) for each in examples])


def fill_rows(examples: Examples, rows: Sequence[np.ndarray], shape: Tuple[int, int]) -> Batch:
    chosen = [[examples[index] for index in row] for row in rows]
    labels = np.full(shape, UNSUPERVISED, np.int32)
    for row, some in zip(labels, chosen):
        packed = np.concatenate([np.where(each.mask, each.labels, UNSUPERVISED) for each in some])
        row[: len(packed)] = packed
    tokens, positions, segments = _side([[each.tokens for each in row] for row in chosen], shape)
    sources = [[each.source for each in row if each.source is not None] for row in chosen]
    return Batch(
        tokens, labels, positions, segments, *(_side(sources, shape) if sources[0] else ())
    )


def _side(rows: Sequence[Sequence[np.ndarray]], shape: Tuple[int, int]) -> np.ndarray:
    """Lay out the decoder's or the encoder's side as tokens, positions and segments."""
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


class Rows:
    """For each row, the indices of its examples. There may be millions, so it holds only arrays."""

    def __init__(self, indices: np.ndarray, row_of_each: np.ndarray) -> None:
        self._indices = indices[np.argsort(row_of_each, kind="stable")]
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(row_of_each))])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self._indices[self._starts[row] : self._starts[row + 1]]


def pack(lengths: np.ndarray, capacity: int) -> Rows:
    """Group the indices of `lengths` into rows, each going to the fullest row that has room."""
    order = _longest_first(lengths, capacity)
    return Rows(order, np.fromiter(_best_fits(lengths[order], capacity), np.int32, len(order)))


def _permutation(random: np.random.RandomState, count: int) -> np.ndarray:
    """Return `random.permutation(count)`, in half the memory."""
    indices = np.arange(count, dtype=np.int32)
    random.shuffle(indices)
    return indices


def _best_fits(lengths: np.ndarray, capacity: int) -> Iterator[int]:
    count = 0
    rows_by_room: Dict[int, array[int]] = {}
    rooms: List[int] = []  # The sorted keys of rows_by_room: never many more than `capacity`.
    for start in range(0, len(lengths), _AT_ONCE):
        for length in lengths[start : start + _AT_ONCE].tolist():
            place = bisect_left(rooms, length)
            if place == len(rooms):
                room, row = capacity, count
                count += 1
            else:
                room = rooms[place]
                row = rows_by_room[room].pop()
                if not rows_by_room[room]:
                    del rooms[place], rows_by_room[room]
            yield row
            room -= length
            if room not in rows_by_room:
                insort(rooms, room)
                rows_by_room[room] = array("i")
            rows_by_room[room].append(row)


def _longest_first(lengths: np.ndarray, capacity: int) -> np.ndarray:
    # Short examples pack well in any order. Sorting them too would fill each row with examples
    # of one length, and so often of one kind. The seed is fixed so that the number of rows, and
    # with it the number of steps, depends on the data alone.
    mixed = _permutation(np.random.RandomState(0), len(lengths))
    rank = np.maximum(lengths[mixed], capacity // 8)
    return mixed[np.argsort(-rank, kind="stable")]
