"""How many threads a process computes with, and how they wait."""

import os
import platform

from podtune.cgroups import core_limits

#: GNU OpenMP's default of 300,000 keeps a core for milliseconds, perhaps from the awaited thread.
#: On other processors a spin is far shorter, and no count has been measured.
_SPINS_BEFORE_SLEEPING = 3000


def let_waiting_threads_sleep() -> None:
    """This takes effect only before PyTorch is imported, which loads OpenMP."""
    if platform.machine() == "x86_64" and "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(_SPINS_BEFORE_SLEEPING))


def share_of_cores(cores: int, processes: int) -> int:
    return max(1, min([cores, *core_limits()]) // processes)


def keep_to_share(processes: int) -> None:
    """PyTorch sees every core, even in a container with a quota, or under srun and mpirun."""
    import torch

    share = share_of_cores(os.cpu_count() or 1, processes)
    if "OMP_NUM_THREADS" not in os.environ and share < torch.get_num_threads():
        torch.set_num_threads(share)
