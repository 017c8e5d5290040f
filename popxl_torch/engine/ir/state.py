"""Buffers, variables and streams: the state that outlives a run or crosses to the host."""

from dataclasses import dataclass
from typing import List, Optional, Tuple

from .graph import Shape, Spec, Value


@dataclass(frozen=True)
class Grouping:
    """A division of the replicas into equal groups. `assignment` gives each replica's group."""

    assignment: Tuple[int, ...]

    @property
    def count(self) -> int:
        return max(self.assignment) + 1

    @property
    def size(self) -> int:
        return len(self.assignment) // self.count

    def members(self, group: int) -> List[int]:
        return [replica for replica, own in enumerate(self.assignment) if own == group]

    def peers(self, replica: int) -> List[int]:
        """Return the members of a replica's group, itself included."""
        return self.members(self.assignment[replica])

    def position(self, replica: int) -> int:
        return self.peers(replica).index(replica)


@dataclass(eq=False)
class Buffer:
    """Entries of one type, private to each replica."""

    spec: Spec
    entries: int = 1


@dataclass(eq=False)
class Variable:
    """A buffer's entry that the host reads and writes. An on-device one has a buffer to itself."""

    shape: Shape  # of one group's data
    buffer: Buffer
    entry: int
    grouping: Grouping  # the replicas of a group start with the same data
    location: str  # the line of the user's program that made it
    shards: int = 1  # above 1, each holds only a flat slice of it
    value: Optional[Value] = None  # its tensor in the main graph, unless it is remote

    def piece(self, replica: int) -> Tuple[int, int]:
        """Return which group's data a replica holds, and which shard of it."""
        return self.grouping.assignment[replica], self.grouping.position(replica) % self.shards


@dataclass(eq=False)
class Stream:
    spec: Spec
    name: str
