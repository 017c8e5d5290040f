"""This process's place in a job, as torchrun or poprun gave it, and how many a job can have."""

import os
import sys
from typing import TYPE_CHECKING, NamedTuple, Optional

from podtune.errors import InputError

if TYPE_CHECKING:
    from podtune.settings import ModelSettings

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA's, AMD's and WSL's.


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


def count_gpus(device: str) -> int:
    """The GPUs that `--device` may use. Without a driver, spares the import of PyTorch."""
    may_have_some = "torch" in sys.modules or any(map(os.path.exists, _GPU_DRIVERS))
    if device not in ("auto", "cuda") or not may_have_some:
        return 0
    import torch

    return torch.cuda.device_count()


def require_fit(settings: "ModelSettings", processes: int, local_processes: int) -> None:
    gpus = count_gpus(settings.device) if local_processes > 1 else 0
    if 0 < gpus < local_processes:
        raise InputError(
            f"Each process needs a GPU, and this host has {gpus} for {local_processes}. "
            f"Lower --instances (with torchrun, --nproc-per-node) to {gpus}, or use --device cpu."
        )
    replicas = settings.tp * settings.dp
    if replicas % processes:
        raise InputError(
            f"{processes} processes cannot share the replicas of --tp {settings.tp} and --dp "
            f"{settings.dp} evenly. Make tp x dp a multiple of {processes}, or start a number of "
            f"processes that divides {replicas}."
        )
