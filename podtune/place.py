"""This process's place in a job, as torchrun, poprun, mpirun or srun gave it."""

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

    @property
    def is_on_one_host(self) -> bool:
        return self.local_processes == self.processes

    def gpu(self, visible: int) -> int:
        """Return the index of this process's GPU. A scheduler may show each task only its own."""
        return self.local_rank % max(visible, 1)


def find_place() -> Place:
    """Ask the innermost launcher: torchrun or mpirun may itself run under srun.

    A job of one process has no launcher, and so may start workers of its own.
    """
    place = _from_torchrun() or _from_open_mpi() or _from_mpich() or _from_srun() or Place()
    return place if place.processes > 1 or place.launcher == "poprun" else Place()


def is_first_process() -> bool:
    """Whether this is the process that prints, and that writes the results."""
    return find_place().rank == 0


def _from_torchrun() -> Optional[Place]:
    return _read("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


def _from_open_mpi() -> Optional[Place]:
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return None
    import popdist  # Slow, which `podtune --help` must not be.

    names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
    place = _read("mpirun", *names)
    if not popdist.isPopdistEnvSet():  # poprun is built on Open MPI.
        return place
    return Place(
        "poprun",
        popdist.getInstanceIndex(),
        popdist.getNumInstances(),
        _number("OMPI_COMM_WORLD_LOCAL_RANK", 0),
        _number("OMPI_COMM_WORLD_LOCAL_SIZE", 1),
    )


def _from_mpich() -> Optional[Place]:
    if "MPI_LOCALRANKID" not in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ:
        return None  # `srun --mpi=pmi2` sets PMI_RANK too, and says more in its own variables.
    return _read("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")


def _from_srun() -> Optional[Place]:
    # Not SLURM_NTASKS: sbatch and salloc set that too, and start only one process.
    processes = _number("SLURM_STEP_NUM_TASKS", 1)
    if processes == 1 or _is_in_srun_shell():
        return None
    rank, local_rank = _number("SLURM_PROCID", 0), _number("SLURM_LOCALID", 0)
    local_ranks = os.environ.get("SLURM_GTIDS", "").split(",")
    return Place("srun", rank, processes, local_rank, len(local_ranks))


def _is_in_srun_shell() -> bool:
    """Whether this is `srun --pty bash`, whose other tasks have no input and end at once.

    The tasks of an srun that is typed there inherit the variable, but not the terminal.
    """
    import psutil

    return "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal() is not None


def _read(launcher: str, rank: str, size: str, local_rank: str, local_size: str) -> Optional[Place]:
    """Return the place that the variables of these names give, if the first two are set."""
    place = Place(
        launcher,
        _number(rank, -1),
        _number(size, -1),
        _number(local_rank, 0),
        _number(local_size, 1),
    )
    return place if min(place.rank, place.processes) >= 0 else None


def _number(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else default
