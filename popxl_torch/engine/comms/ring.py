"""Gathers and reduce-scatters between processes, in chunks that travel while others are computed.

In turn k, each process sends to the one k places after it, and hears from the one k places before.
Tensors are taken flat, and a process's *run* is the chunks of the members that it holds.
"""

import functools
from dataclasses import dataclass
from typing import Any, Callable, Dict, Iterator, List, Sequence, Tuple

import torch
import torch.distributed as dist
from torch import Tensor

#: Gives the elements from a start to a stop, of one member's term of a sum.
Term = Callable[[int, int], Tensor]


@dataclass(frozen=True)
class Ring:
    """The processes that hold one group."""

    channel: Any  # a weak reference to their process group, if they are several
    ranks: Sequence[int]
    counts: Sequence[int]  # how many members each holds
    place: int  # this process's

    @property
    def turns(self) -> range:
        return range(1, len(self.ranks))

    def run(self, ahead: int, chunk: int) -> Tuple[int, int]:
        """Return the start and stop of the run of the process `ahead` places after this one."""
        place = (self.place + ahead) % len(self.ranks)
        start = sum(self.counts[:place]) * chunk
        return start, start + self.counts[place] * chunk

    def exchange(self, turn: int, sent: Tensor, received: Tensor) -> List[Any]:
        """Start a send and a receive, in one batch as NCCL needs. Return what to wait for."""
        to, source = (self.ranks[(self.place + step) % len(self.ranks)] for step in (turn, -turn))
        sent = sent.as_strided(sent.shape, (1,))  # one element is contiguous at any stride
        return dist.batch_isend_irecv(
            [
                dist.P2POp(dist.irecv, received.view(torch.uint8), source, self.channel()),
                dist.P2POp(dist.isend, sent.view(torch.uint8), to, self.channel()),
            ]
        )


class Gathering:
    """An all-gather that has been started."""

    def __init__(self, ring: Ring, members: List[Tensor]) -> None:
        self._ring, self._chunk = ring, members[0].numel()
        self._whole = members[0].new_empty(sum(ring.counts) * self._chunk)
        torch.cat([member.reshape(-1) for member in members], out=self._run(0))
        self._pending = {t: ring.exchange(t, self._run(0), self._run(-t)) for t in ring.turns}

    def arrivals(self) -> Iterator[Tuple[int, Tensor]]:
        """Yield each run's start and data as soon as it arrives, this process's own first."""
        for turn in (0, *self._ring.turns):
            for work in self._pending.pop(turn, ()):
                work.wait()
            yield self._ring.run(-turn, self._chunk)[0], self._run(-turn)

    def whole(self) -> Tensor:
        for _ in self.arrivals():
            pass
        return self._whole

    def _run(self, ahead: int) -> Tensor:
        return self._whole[slice(*self._ring.run(ahead, self._chunk))]


def reduce_scatter(
    ring: Ring, members: List[Term], chunk: int, dtype: torch.dtype
) -> Dict[int, Tensor]:
    """Return the local members' chunks of the sum, by their positions in the group.

    What others need is computed and sent first, so that it travels while the rest is computed.
    """
    wide = torch.promote_types(dtype, torch.float32)
    sent_as = dtype if max(ring.counts) == 1 else wide  # a sum is rounded only once

    def local_sum(ahead: int) -> Tensor:
        terms = (member(*ring.run(ahead, chunk)).to(sent_as) for member in members)
        return functools.reduce(torch.add, terms).contiguous()

    start, stop = ring.run(0, chunk)
    messages = []
    for turn in ring.turns:
        sent = local_sum(turn)
        received = sent.new_empty(stop - start)
        messages.append((sent, received, ring.exchange(turn, sent, received)))
    total = local_sum(0)
    for _, received, works in messages:
        for work in works:
            work.wait()
        total = received.to(wide).add_(total)
    return dict(enumerate(total.to(dtype).split(chunk), start // chunk))
