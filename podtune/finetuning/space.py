"""Whether the disk has room for all that a run will write."""

import math
import os
import shutil
from pathlib import Path

from modelling import checkpoint_shapes
from podtune.checkpoints.tensors import FLOAT32_BYTES, KINDS
from podtune.console import counted
from podtune.device import scratch_root
from podtune.errors import InputError
from podtune.finetuning.output import RunFolder
from podtune.finetuning.plan import Plan

_OFFLOADED_BYTES = 16  # For each parameter: its weight, its gradient and two moments.


def require_space(plan: Plan, folder: RunFolder, done: int, local_share: float) -> None:
    """Counts the checkpoints that stay, one more that is being written, and the model.

    `local_share` is the part of the job's processes that this host runs.
    """
    settings = plan.settings
    parameters = sum(map(math.prod, checkpoint_shapes(plan.config).values()))
    checkpoint = len(KINDS) * FLOAT32_BYTES * parameters
    model = parameters * (FLOAT32_BYTES if settings.save_precision == "float32" else 2)
    saves = plan.steps - done  # By the clock, any step may be saved.
    if settings.save_every and saves:
        saves = math.ceil(plan.steps / settings.save_every) - done // settings.save_every
    count = min(saves, max(1, settings.keep_checkpoints + 1 - len(folder.store.folders())))
    parts = [f"{counted(count, 'checkpoint')} of {_size(checkpoint)}", f"a model of {_size(model)}"]
    needed = count * checkpoint + model
    disk = _existing(folder.store.path)
    scratch = _existing(scratch_root(settings.scratch_dir).absolute())
    if plan.device.offload == "disk" and disk.stat().st_dev == scratch.stat().st_dev:
        offloaded = int(_OFFLOADED_BYTES * parameters * local_share)
        parts.append(f"{_size(offloaded)} in --scratch_dir, which is on the same disk")
        needed += offloaded
    free = shutil.disk_usage(disk).free
    if needed > free:
        fewer = ", lower --keep_checkpoints" if count > 2 else ""
        raise InputError(
            f"--output {settings.output} has {_size(free)} free, but the run needs "
            f"{_size(needed)}: {', and '.join(parts)}. "
            f"Free some space{fewer}, or give another --output."
        )


def _existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
