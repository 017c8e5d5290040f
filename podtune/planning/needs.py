"""Where a job's memory lies, and whether there is room for it there."""

import sys
from typing import Dict, List, NamedTuple, Optional

from .job import Job
from .machine import Room
from .memory import Holders, footprint, variable_bytes

#: Python, PyTorch, Transformers, a tokenizer, and freed memory that the allocator keeps.
_LIBRARIES = 350 * 2**20
_CUDA_ON_HOST, _CUDA_ON_GPU = 2**30, 2**30
_EXPORT_SHARD = 2**30
_USABLE = 0.9  # of memory, since a need is only an estimate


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


def needs(job: Job, room: Room) -> List[Need]:
    """Of the first host, which needs the most. `job` must have no choice left open."""
    process = footprint(job, Holders.in_a_process(job))
    buffers = {name: size * job.instances for name, size in process.buffers.items()}
    on_disk = job.offload == "disk"
    found = []
    host = {"libraries": _LIBRARIES * job.instances}
    working = 0
    if job.is_ipu:  # The SDK copies each variable whole when it is made.
        host["copies of variables"] = variable_bytes(job) * job.instances
    if job.on_pod:
        found += _ipu_needs(job)
    elif job.device == "cuda":
        held = process.buffers if job.offload == "none" else {"loaded": process.loaded}
        gpu = {"libraries": _CUDA_ON_GPU, **held, "working": process.working}
        found += [Need("gpu", "memory on each GPU", gpu, room.accelerator, _USABLE)]
        host["libraries"] += _CUDA_ON_HOST * job.instances
        host.update(buffers if job.offload == "host" else {})
    else:
        host.update({} if on_disk else buffers)
        working = process.working * job.instances
    host["working"] = max(working, _file_transfers(job))
    found += [Need("host", "memory on each host", host, room.host, _USABLE)]
    return found + _disk_needs(job, room, buffers if on_disk else {})


def excess(job: Job, room: Room) -> float:
    """How far the job is from fitting, and 0 if it does."""
    return sum(max(0.0, need.load - 1) for need in needs(job, room))


def amount(size: float) -> str:
    """Such as "12.3 GiB"."""
    for unit, name in ((2**40, "TiB"), (2**30, "GiB")):
        if size >= unit:
            return f"{size / unit:,.1f} {name}"
    return f"{size / 2**20:,.{0 if size >= 10 * 2**20 else 1}f} MiB"


def _ipu_needs(job: Job) -> List[Need]:
    replica = footprint(job, Holders())
    phase = {"loaded": replica.loaded, "working": replica.working}
    chip, remote = _bytes(job.ipu_memory, 10**6), _bytes(job.remote_memory, 10**9)
    return [
        Need("ipu", "memory on each IPU", phase, chip, _USABLE),
        Need("remote", "remote memory for each IPU", replica.buffers, remote, _USABLE),
    ]


def _bytes(size: Optional[float], unit: int) -> Optional[int]:
    return None if size is None else round(min(size * unit, sys.maxsize))


def _disk_needs(job: Job, room: Room, offloaded: Dict[str, int]) -> List[Need]:
    scratch = {"offloaded files": sum(offloaded.values())} if offloaded else {}
    output = {"checkpoints and model": _output(job)} if job.training else {}
    if room.one_disk and scratch and output:
        return [Need("disk", "disk space", {**scratch, **output}, room.scratch)]
    found = [
        Need("scratch", "disk space in --scratch_dir", scratch, room.scratch),
        Need("output", "disk space in --output", output, room.output),
    ]
    return [need for need in found if need.parts]


def _output(job: Job) -> int:
    """At its fullest: an old checkpoint goes only once a newer one is complete."""
    adapters = 1 if job.shape.config.lora else 0
    trained = ((job.keep_checkpoints + 1) * 3 + adapters) * job.shape.trained
    return 4 * (trained + job.shape.parameters)


def _file_transfers(job: Job) -> int:
    """Reading holds a tensor and a copy of it. Writing holds a file's worth besides."""
    tensor = 4 * job.shape.largest_tensor
    if job.weight_bits:  # A head is quantised from the whole table.
        return 2 * tensor * job.instances
    if not job.training:  # The embedding and a tied head load first, while there is still room.
        later = (shard.size for stage in job.shape.stages(1)[1:] for shard in stage.owned)
        return 2 * 4 * max(later) * job.instances
    written = min(4 * job.shape.parameters, _EXPORT_SHARD)
    return max(2 * tensor * job.instances, written + tensor)
