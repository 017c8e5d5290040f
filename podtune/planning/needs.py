"""The memory and disk space that a machine has, and that a job needs in each place."""

import os
import shutil
import sys
from pathlib import Path
from typing import Dict, List, NamedTuple, Optional, Tuple

import psutil
import torch

from podtune.cgroups import memory_limits
from podtune.console import counted
from podtune.errors import InputError
from podtune.planning.memory import CACHE, Holders, footprint, variable_bytes
from podtune.planning.workload import Workload


class Room(NamedTuple):
    """Bytes in each place. None is unknown, and so never too little."""

    host: Optional[int] = None
    accelerator: Optional[int] = None
    scratch: Optional[int] = None
    output: Optional[int] = None
    one_disk: bool = False  # whether the last two are the same space


class Machine(NamedTuple):
    free: Room
    total: Room  # what does not change from one start of a job to the next
    gpus: int = 0


UNKNOWN_MACHINE = Machine(Room(), Room())


def this_machine(device: str, scratch: Path, output: Optional[Path] = None) -> Machine:
    free, total = host_memory()
    scratch, output = _nearest_existing(scratch), output and _nearest_existing(output)
    free_room = Room(
        host=free,
        scratch=shutil.disk_usage(scratch).free,
        output=shutil.disk_usage(output).free if output else None,
        one_disk=output is not None and output.stat().st_dev == scratch.stat().st_dev,
    )
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    free_there, total_there = torch.cuda.mem_get_info() if gpus else (None, None)
    return Machine(free_room._replace(accelerator=free_there), Room(total, total_there), gpus)


def host_memory(root: Path = Path("/")) -> Tuple[int, int]:
    """Return the free and total bytes. Free includes the page cache, and this process's own."""
    system, own = psutil.virtual_memory(), psutil.Process().memory_info()
    free, total = system.available, system.total
    for limit, used in memory_limits(root):
        free, total = min(free, max(0, limit - used)), min(total, limit)
    in_files = getattr(own, "shared", 0)  # Only Linux says.
    return min(total, free + own.rss - in_files), total


def _nearest_existing(folder: Path) -> Path:
    """Return the folder, or its nearest ancestor that exists."""
    folder = folder.absolute()
    return next(each for each in (folder, *folder.parents) if os.path.exists(each))


#: Python, PyTorch, Transformers, a tokenizer, and freed memory that the allocator keeps.
_LIBRARIES = 350 * 2**20
_CUDA_ON_HOST, _CUDA_ON_GPU = 2**30, 2**30
_EXPORT_SHARD = 2**30
_OFFLOADED, _BEST = "offloaded files", "best step"
USABLE = 0.9  # of memory, since a need is only an estimate


class Need(NamedTuple):
    place: str
    description: str
    parts: Dict[str, int]
    room: Optional[int] = None
    usable: float = 1.0

    @property
    def size(self) -> int:
        return sum(self.parts.values())

    @property
    def load(self) -> float:
        """Above 1, the job does not fit."""
        return 0.0 if self.room is None else self.size / max(1, self.room * self.usable)


def needs(work: Workload, room: Room, checkpoints: Optional[int] = None) -> List[Need]:
    """List the needs of the first host, which has the most. No choice may be left open.

    By default it counts a new run's `checkpoints`: an old one goes only once a newer is complete.
    """
    process = footprint(work, Holders.in_a_process(work))
    buffers = {name: size * work.instances for name, size in process.buffers.items()}
    on_disk = work.offload == "disk"
    found = []
    host = {"libraries": _LIBRARIES * work.instances}
    working, transfers = 0, _file_transfers(work)
    if work.is_ipu:  # The SDK copies each variable whole when it is made.
        host["copies of variables"] = variable_bytes(work) * work.instances
    if work.on_pod:
        found += _ipu_needs(work)
    elif work.device == "cuda":
        held = process.buffers
        if work.offload != "none":
            held = {"loaded": process.loaded + process.ahead * (work.offload == "host")}
            if buffers.pop(CACHE, None):  # It stays on the GPU.
                held[CACHE] = process.buffers[CACHE]
        gpu = {"libraries": _CUDA_ON_GPU, **held, "working": process.working}
        found += [Need("gpu", "memory on each GPU", gpu, room.accelerator, USABLE)]
        host["libraries"] += _CUDA_ON_HOST * work.instances
        host.update(buffers if work.offload == "host" else {})
    else:
        host.update({} if on_disk else buffers)
        working = process.working * work.instances
        transfers -= host.get(CACHE, 0)  # It takes no memory until the weights have loaded.
    host["working"] = max(working, transfers)
    found += [Need("host", "memory on each host", host, room.host, USABLE)]
    checkpoints = work.keep_checkpoints + 1 if checkpoints is None else checkpoints
    return found + _disk_needs(work, room, sum(buffers.values()) * on_disk, checkpoints)


def excess(work: Workload, room: Room) -> float:
    """Return how far the job is from fitting, or 0 if it fits."""
    return sum(max(0.0, need.load - 1) for need in needs(work, room))


def amount(size: float) -> str:
    """Format bytes, as in "12.3 GiB"."""
    for unit, name in ((2**40, "TiB"), (2**30, "GiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 2**20:,.{0 if size >= 10 * 2**20 else 1}f} MiB"


def _ipu_needs(work: Workload) -> List[Need]:
    replica = footprint(work, Holders())
    phase = {"loaded": replica.loaded, "working": replica.working}
    chip, remote = _bytes(work.ipu_memory, 10**6), _bytes(work.remote_memory, 10**9)
    return [
        Need("ipu", "memory on each IPU", phase, chip, USABLE),
        Need("remote", "remote memory for each IPU", replica.buffers, remote, USABLE),
    ]


def _bytes(size: Optional[float], unit: int) -> Optional[int]:
    return None if size is None else round(min(size * unit, sys.maxsize))


def require_disk_space(work: Workload, room: Room, output: str, checkpoints: int) -> None:
    """Raise unless `output` has room for the model and for so many more checkpoints."""
    *_, need = needs(work, room, checkpoints)
    if need.load <= 1:
        return
    parts = [
        f"{counted(checkpoints, 'checkpoint')} of {amount(_checkpoint_bytes(work))}",
        f"a model of {amount(_model_bytes(work))}",
    ]
    if _BEST in need.parts:
        parts += [f"{amount(need.parts[_BEST])} for best/, which --keep_best false leaves out"]
    if _OFFLOADED in need.parts:
        parts += [f"{amount(need.parts[_OFFLOADED])} in --scratch_dir, which is on the same disk"]
    fewer = ", lower --keep_checkpoints" if checkpoints > 2 else ""
    raise InputError(
        f"--output {output} has {amount(need.room or 0)} free, but the run needs "
        f"{amount(need.size)}: {', and '.join(parts)}. "
        f"Free some space{fewer}, or give another --output."
    )


def _disk_needs(work: Workload, room: Room, offloaded: int, checkpoints: int) -> List[Need]:
    scratch = {_OFFLOADED: offloaded} if offloaded else {}
    saved = checkpoints * _checkpoint_bytes(work) + _model_bytes(work)
    output = {"checkpoints and model": saved} if work.training else {}
    if output and work.keeps_best and checkpoints:
        # Each checkpoint may hold on to an earlier one. One more fits where the model will go.
        output[_BEST] = min(checkpoints, work.keep_checkpoints) * _best_bytes(work)
    if room.one_disk and scratch and output:
        return [Need("disk", "disk space", {**scratch, **output}, room.scratch)]
    found = [
        Need("scratch", "disk space in --scratch_dir", scratch, room.scratch),
        Need("output", "disk space in --output", output, room.output),
    ]
    return [need for need in found if need.parts]


def _checkpoint_bytes(work: Workload) -> int:
    """A float32 weight and two moments for each trained parameter."""
    return 4 * (work.shape.stored + 2 * work.shape.trained)


def _model_bytes(work: Workload) -> int:
    """`model/`, and with LoRA `adapter/` too."""
    model = (4 if work.save_precision == "float32" else 2) * work.shape.parameters
    return model + (4 * work.shape.stored if work.shape.config.lora else 0)


def _best_bytes(work: Workload) -> int:
    return 4 * work.shape.stored if work.shape.config.lora else _model_bytes(work)


def _file_transfers(work: Workload) -> int:
    """Estimate the memory for model files: a tensor and its copy, and in writing a whole file."""
    tensor = 4 * work.shape.largest_tensor
    if work.weight_bits and not work.training:  # A head is quantised from the whole table.
        return 2 * tensor * work.instances
    if not work.training:  # The embedding loads first, while there is still room.
        _, *between, head = work.shape.stages(1)
        inner = 2 * 4 * max(shard.size for stage in between for shard in stage.owned)
        # A head is used as stored, which is usually in half precision, unless it is converted.
        item = 2 * 4 if work.is_ipu else 2 + 4 * (work.item_size == 4 and not work.keeps_half)
        # Generation reads a tied head again.
        last = max((shard.size for shard in (head.owned if work.scoring else head.used)), default=0)
        return max(inner, item * last) * work.instances
    written = min(4 * work.shape.parameters, _EXPORT_SHARD)
    return max(2 * tensor * work.instances, written + tensor)
