"""This process's place in a job, as torchrun or poprun gave it."""

import os
from typing import NamedTuple, Optional


class Layout(NamedTuple):
    """The settings that decide how many processes a job has."""

    tp: int = 1
    dp: int = 1
    instances: Optional[int] = None
    device: str = "auto"

    @property
    def replicas(self) -> int:
        return self.tp * self.dp


class Place(NamedTuple):
    launcher: Optional[str] = None
    rank: int = 0
    processes: int = 1
    local_rank: int = 0  # Among the processes of this host.
    local_processes: int = 1


def find_place() -> Place:
    def number(name: str, default: int) -> int:
        return int(os.environ.get(name, default))

    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Place(
            "torchrun",
            number("RANK", 0),
            number("WORLD_SIZE", 1),
            number("LOCAL_RANK", 0),
            number("LOCAL_WORLD_SIZE", 1),
        )
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:  # poprun is built on Open MPI.
        return Place()
    import popdist  # Slow, which `podtune --help` must not be.

    if popdist.isPopdistEnvSet():
        return Place(
            "poprun",
            popdist.getInstanceIndex(),
            popdist.getNumInstances(),
            number("OMPI_COMM_WORLD_LOCAL_RANK", 0),
            number("OMPI_COMM_WORLD_LOCAL_SIZE", 1),
        )
    return Place()


def is_first_process() -> bool:
    """Whether this is the process that prints, and that writes the results."""
    return find_place().rank == 0
