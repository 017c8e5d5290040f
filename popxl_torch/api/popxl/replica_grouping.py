"""Divisions of the replicas into equal groups."""

from typing import TYPE_CHECKING, List, Optional, Sequence

from popxl_torch.engine.ir.state import Grouping

from .context import get_ir

if TYPE_CHECKING:
    from .ir import Ir


def _assign(replicas: int, stride: int, size: int) -> List[int]:
    return [r % stride + stride * (r // (stride * size)) for r in range(replicas)]


class ReplicaGrouping:
    """Made by `Ir.replica_grouping` and `Ir.replica_grouping_from_assignments`."""

    def __init__(self, ir: "Ir", assignment: Sequence[int]) -> None:
        self._ir, self._core = ir, Grouping(tuple(map(int, assignment)))
        groups = list(dict.fromkeys(self.assignment))
        if len(assignment) != ir.replication_factor:
            raise ValueError(
                f"{assignment} must name a group for {ir.replication_factor} replicas."
            )
        if groups != list(range(len(groups))):
            raise ValueError(f"{assignment} must number its groups from 0, as they first appear.")
        if len({self.assignment.count(group) for group in groups}) > 1:
            raise ValueError(f"The groups of {assignment} differ in size.")

    @classmethod
    def _strided(cls, ir: "Ir", stride: int, size: Optional[int]) -> "ReplicaGrouping":
        replicas = ir.replication_factor
        if size is None and stride > 0:
            size = replicas // stride
        if size is None or min(stride, size) < 1 or replicas % (stride * size):
            raise ValueError(
                f"A stride of {stride} times a group size of {size} "
                f"must divide the {replicas} replicas."
            )
        return cls(ir, _assign(replicas, stride, size))

    @property
    def assignment(self) -> List[int]:
        return list(self._core.assignment)

    @property
    def group_size(self) -> int:
        return self._core.size

    @property
    def num_groups(self) -> int:
        return self._core.count

    @property
    def is_const(self) -> bool:
        replicas = len(self.assignment)
        return self.assignment == _assign(replicas, self._first_gap(), self.group_size)

    @property
    def stride(self) -> int:
        if not self.is_const:
            raise NotImplementedError(f"{self!r} has no constant stride.")
        return self._first_gap()

    @property
    def const_rg(self) -> "ReplicaGrouping":
        """The grouping of constant stride with the largest groups that each lie in one of these."""
        if self.is_const:
            return self
        own, replicas = self.assignment, len(self.assignment)
        candidates = (
            _assign(replicas, stride, size)
            for size in range(self.group_size, 0, -1)
            for stride in range(1, replicas + 1)
            if not replicas % (stride * size)
        )
        finer = next(c for c in candidates if len(set(zip(c, own))) == len(set(c)))
        return ReplicaGrouping(self._ir, finer)

    def transpose(self) -> "ReplicaGrouping":
        """Group together the replicas that have the same position in their groups."""
        replicas = range(len(self.assignment))
        return ReplicaGrouping(self._ir, [self._core.position(r) for r in replicas])

    def _first_gap(self) -> int:
        return self._core.members(0)[1] if self.group_size > 1 else 1

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ReplicaGrouping):
            raise TypeError(f"A ReplicaGrouping cannot be compared with {other!r}.")
        return self._ir is other._ir and self._core == other._core

    def __repr__(self) -> str:
        return f"ReplicaGrouping(assignment={self.assignment})"


def _or_all_replicas(grouping: Optional[ReplicaGrouping]) -> ReplicaGrouping:
    if grouping is None:
        return get_ir()._all_replicas
    if not isinstance(grouping, ReplicaGrouping):
        raise TypeError(f"A grouping is made by ir.replica_grouping, unlike {grouping!r}.")
    return grouping
