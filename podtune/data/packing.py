"""Deciding which examples share a row."""

from bisect import bisect_left, insort
from typing import Dict, List

import numpy as np


def pack(lengths: np.ndarray, capacity: int) -> List[List[int]]:
    """Group the indices of `lengths` into rows, each going to the fullest row that has room."""
    rows: List[List[int]] = []
    rows_by_room: Dict[int, List[List[int]]] = {}
    rooms: List[int] = []  # The sorted keys of rows_by_room: never many more than `capacity`.
    for index in _longest_first(lengths, capacity):
        length = int(lengths[index])
        place = bisect_left(rooms, length)
        if place == len(rooms):
            room = capacity
            rows.append([])
            row = rows[-1]
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place], rows_by_room[room]
        row.append(index)
        room -= length
        if room not in rows_by_room:
            insort(rooms, room)
        rows_by_room.setdefault(room, []).append(row)
    return rows


def _longest_first(lengths: np.ndarray, capacity: int) -> List[int]:
    # Short examples pack well in any order. Sorting them too would fill each row with examples
    # of one length, and so often of one kind. The seed is fixed so that the number of rows, and
    # with it the number of steps, depends on the data alone.
    mixed = np.random.RandomState(0).permutation(len(lengths))
    rank = np.maximum(lengths[mixed], capacity // 8)
    order: List[int] = mixed[np.argsort(-rank, kind="stable")].tolist()
    return order
