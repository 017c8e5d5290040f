"""Copying places of the key-value cache from one slot to another, for beams that split."""

import functools
from typing import Iterator, List, Mapping, Sequence, Tuple

import numpy as np
import popxl
from popxl import Tensor, ops
from popxl.streams import HostToDeviceStream

from modelling import ModelConfig
from podtune.programs.control import for_each
from podtune.programs.replicas import Replicas

#: Places copied in one run: a few where beams part, or many of the prompt that they start from.
_CHUNKS = (16, 256)


class Forking:
    """Branches of the generation program, from `first_mode` on, and what to feed them."""

    def __init__(
        self, cache: Sequence[popxl.RemoteBuffer], config: ModelConfig, first_mode: int
    ) -> None:
        self._cache, self._layers, self._first_mode = cache, config.layers, first_mode
        self._replicas = Replicas(config)
        slots, self._capacity, *_ = cache[0].tensor_shape
        chunks = _CHUNKS if slots > 1 else ()
        self._streams = [popxl.h2d_stream((2, size), popxl.int32, "rows") for size in chunks]
        self.branches = [functools.partial(self._branch, stream) for stream in self._streams]

    def _branch(self, stream: HostToDeviceStream) -> None:
        sources, targets = (part.flatten() for part in ops.split(self._replicas.receive(stream), 2))
        *_, heads, features = self._cache[0].tensor_shape
        zeros = ops.init((targets.nelms, heads * features), popxl.int32)
        for_each(self._layers, self._layer, sources, targets.reshape((-1, 1)) + zeros)

    def _layer(self, index: Tensor, sources: Tensor, targets: Tensor) -> List[Tensor]:
        for buffer in self._cache:
            rows = ops.remote_load(buffer, index).reshape((-1, targets.shape[1]))
            rows = ops.scatter(rows, targets, ops.gather(rows, sources))
            ops.remote_store(buffer, index, rows.reshape(buffer.tensor_shape))
        return [sources, targets]

    def runs(
        self, parents: Mapping[int, int], places: Sequence[Sequence[int]]
    ) -> Iterator[Tuple[int, HostToDeviceStream, np.ndarray]]:
        """The mode, stream and data of each run. `places` names what each slot's places hold."""
        moves = self._moves(parents, places)
        done, total = 0, max(map(len, moves))
        while done < total:
            choice = int(total - done > _CHUNKS[1] // 2)
            size = _CHUNKS[choice]
            # Spare entries copy the first slot's padding place onto itself.
            rows = np.full((len(moves), size, 2), self._capacity - 1)
            for own_rows, own_moves in zip(rows, moves):
                chunk = np.reshape(own_moves[done : done + size], (-1, 2))
                own_rows[: len(chunk)] = chunk
            yield self._first_mode + choice, self._streams[choice], rows.transpose(0, 2, 1)
            done += size

    def _moves(
        self, parents: Mapping[int, int], places: Sequence[Sequence[int]]
    ) -> List[List[Tuple[int, int]]]:
        """For each copy of the model, the rows of its cache to read and to write."""
        dp = self._replicas.dp
        moves: List[List[Tuple[int, int]]] = [[] for _ in range(dp)]
        for slot, parent in parents.items():
            if slot % dp != parent % dp or parents.get(parent, parent) != parent:
                raise ValueError(
                    f"Slot {slot} cannot go on from slot {parent}, which must lie on the same "
                    "copy of the model and keep its own sequence."
                )
            held, wanted = places[slot], places[parent]
            shared = min(len(held), len(wanted))
            while shared and held[shared - 1] != wanted[shared - 1]:
                shared -= 1
            source, target = parent // dp * self._capacity, slot // dp * self._capacity
            moves[slot % dp] += [(source + p, target + p) for p in range(shared, len(wanted))]
        return moves
