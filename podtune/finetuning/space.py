"""Whether the disk has room for all that a run will write."""

import math
import shutil

from podtune.checkpoints.tensors import checkpoint_bytes, model_bytes, offloaded_bytes
from podtune.console import counted
from podtune.device import scratch_root
from podtune.errors import InputError
from podtune.finetuning.output import RunFolder
from podtune.finetuning.plan import Plan
from podtune.planning.machine import nearest_existing
from podtune.planning.needs import amount


def require_space(plan: Plan, folder: RunFolder, done: int, local_share: float) -> None:
    """Counts the checkpoints that stay, one more that is being written, and the model.

    `local_share` is the part of the job's processes that this host runs.
    """
    settings = plan.settings
    checkpoint = checkpoint_bytes(plan.config)
    model = model_bytes(plan.config, settings.save_precision)
    saves = plan.steps - done  # By the clock, any step may be saved.
    if settings.save_every and saves:
        saves = math.ceil(plan.steps / settings.save_every) - done // settings.save_every
    count = min(saves, max(1, settings.keep_checkpoints + 1 - len(folder.store.folders())))
    parts = [
        f"{counted(count, 'checkpoint')} of {amount(checkpoint)}",
        f"a model of {amount(model)}",
    ]
    needed = count * checkpoint + model
    disk = nearest_existing(folder.store.path)
    scratch = nearest_existing(scratch_root(settings.scratch_dir))
    if plan.device.offload == "disk" and disk.stat().st_dev == scratch.stat().st_dev:
        offloaded = int(offloaded_bytes(plan.config) * local_share)
        parts.append(f"{amount(offloaded)} in --scratch_dir, which is on the same disk")
        needed += offloaded
    free = shutil.disk_usage(disk).free
    if needed > free:
        fewer = ", lower --keep_checkpoints" if count > 2 else ""
        raise InputError(
            f"--output {settings.output} has {amount(free)} free, but the run needs "
            f"{amount(needed)}: {', and '.join(parts)}. "
            f"Free some space{fewer}, or give another --output."
        )
