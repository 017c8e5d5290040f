"""Deciding which examples share a row. There may be millions, so nothing is an object for each."""

from array import array
from bisect import bisect_left, insort
from typing import Dict, Iterator, List

import numpy as np

_AT_ONCE = 2**14


class Rows:
    """For each row, the indices of its examples."""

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


def permutation(random: np.random.RandomState, count: int) -> np.ndarray:
    """`random.permutation(count)` in half the memory."""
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
    mixed = permutation(np.random.RandomState(0), len(lengths))
    rank = np.maximum(lengths[mixed], capacity // 8)
    return mixed[np.argsort(-rank, kind="stable")]
