"""Replicas spread over the processes of `torch.distributed`, and collectives between them."""

import functools
import weakref
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Callable, Dict, List, Sequence, Tuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..ir.graph import Op
from ..ir.state import Grouping
from ..ops.collectives import ALL_GATHER
from . import started
from .chunked import REDUCE_SCATTER, START_GATHER
from .ring import Ring

_TIMEOUT = timedelta(days=14)  # a peer may be saving; one that dies closes its connections
_REDUCE_OPS = {"min": "MIN", "and": "MIN", "max": "MAX", "or": "MAX"}  # the others are sums


def world() -> Tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    started = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if started else (0, 1)


@dataclass(frozen=True)
class Processes:
    """The processes of a job. Each holds an equal, consecutive range of the replicas."""

    replicas: int
    index: int = 0
    count: int = 1
    # Weak references, since a process group that outlives torch.distributed can abort the exit.
    _channels: Dict[Tuple[int, ...], Any] = field(default_factory=dict)

    @property
    def local(self) -> range:
        size = self.replicas // self.count
        return range(self.index * size, (self.index + 1) * size)

    def owner(self, replica: int) -> int:
        return replica // len(self.local)

    def owners(self, grouping: Grouping) -> List[List[int]]:
        """Return the process of each member of each group."""
        return [list(map(self.owner, grouping.members(group))) for group in range(grouping.count)]

    def spans(self, grouping: Grouping) -> bool:
        """Return whether any of the groups lies in several processes."""
        return any(len(set(owners)) > 1 for owners in self.owners(grouping))

    def connect(self, grouping: Grouping) -> None:
        """Create the process groups. All processes must call this alike, in the same order."""
        for group in range(grouping.count):
            owners = self._owners(grouping.members(group))
            if len(owners) > 1 and owners not in self._channels:
                is_all = len(owners) == self.count
                channel = dist.group.WORLD if is_all else dist.new_group(owners, _TIMEOUT)
                self._channels[owners] = weakref.ref(channel) if self.index in owners else None

    def collective(self, op: Op, members: Sequence[int], **attrs: Any) -> Callable[..., Any]:
        """Return a function from the local members' operands to the whole group's result."""
        assert op.run
        owners = self._owners(members)
        counts = [sum(self.owner(member) == owner for member in members) for owner in owners]
        if op in (START_GATHER, REDUCE_SCATTER, *started.OPS):
            ring = Ring(self._channels.get(owners), owners, counts, owners.index(self.index))
            return functools.partial(op.run, ring, **attrs)
        if len(owners) == 1:
            return functools.partial(op.run, **attrs)
        channel = self._channels[owners]
        if op is ALL_GATHER:
            return functools.partial(_all_gather, channel, counts, attrs["axis"])
        return functools.partial(_all_reduce, channel, op.run, **attrs)

    def fetch(
        self, replica: int, read: Callable[[], Tensor], blank: Callable[[], Tensor]
    ) -> Tensor:
        """Broadcast one replica's tensor to every process."""
        if self.count == 1:
            return read()
        data = read().cpu().contiguous() if replica in self.local else blank()
        dist.broadcast(_as_bytes(data), self.owner(replica))
        return data

    def _owners(self, members: Sequence[int]) -> Tuple[int, ...]:
        return tuple(sorted({self.owner(member) for member in members}))


def _as_bytes(t: Tensor) -> Tensor:
    """View a tensor as bytes, since a communication backend may not know its type."""
    return t.reshape(-1).view(torch.uint8)


def _all_gather(channel: Any, counts: List[int], axis: int, members: List[Tensor]) -> Tensor:
    # A process that holds fewer members than another sends one again, to fill its message.
    own = torch.stack(members + members[:1] * (max(counts) - len(members)))
    received = [torch.empty_like(own) for _ in counts]
    dist.all_gather([_as_bytes(t) for t in received], _as_bytes(own), channel())
    return torch.cat([piece for t, count in zip(received, counts) for piece in t[:count]], axis)


def _all_reduce(
    channel: Any, locally: Any, members: List[Tensor], group: Grouping, how: str = "add"
) -> Tensor:
    dtype = members[0].dtype
    wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)
    total = locally([t.to(wide) for t in members], group, "add" if how == "mean" else how)
    total = total.contiguous()
    dist.all_reduce(total, getattr(dist.ReduceOp, _REDUCE_OPS.get(how, "SUM")), channel())
    return (total / group.size if how == "mean" else total).to(dtype)
