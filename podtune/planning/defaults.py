"""Closes the choices that a job's settings leave open."""

import math
from dataclasses import replace
from typing import List

from .job import Job
from .machine import Machine, Room
from .needs import excess

_MICRO_BATCH_TOKENS = 1024
_PASS_TOKENS = 2**15  # enough arithmetic to hide loading the weights, even on a GPU
_OFFLOADS = {"cpu": ["none", "disk"], "cuda": ["none", "host", "disk"]}


def settle(job: Job, machine: Machine) -> Job:
    """The fastest way that fits in the memory now free, or else the one that comes nearest.

    Dropout masks depend on the sizes of a micro-batch and a pass. Those two never depend on free
    memory, so that a resumed run continues exactly.
    """
    if job.training or job.scoring:
        rows = job.micro_batch_size or math.ceil(_MICRO_BATCH_TOKENS / job.sequence_length)
        job = replace(job, micro_batch_size=min(rows, job.rows))
    if job.training:
        job = replace(job, micro_batches_per_pass=_pass_size(job, machine.total))
    return _fastest(job, machine.free)


def _fastest(job: Job, room: Room) -> Job:
    room = room._replace(output=None, one_disk=False)  # Every way writes the same results.
    return min(_ways(job), key=lambda way: excess(way, room))


def _ways(job: Job) -> List[Job]:
    """From the fastest to the most frugal."""
    offloads = _OFFLOADS.get(job.device, ["none"]) if job.offload == "auto" else [job.offload]
    recomputes = [False, True] if job.training and job.recompute is None else [bool(job.recompute)]
    return [replace(job, offload=o, recompute=r) for o in offloads for r in recomputes]


def _pass_size(job: Job, total: Room) -> int:
    assert job.micro_batch_size
    count = math.ceil(job.rows / job.micro_batch_size)
    if job.micro_batches_per_pass:
        return min(job.micro_batches_per_pass, count)
    single = _fastest(replace(job, micro_batches_per_pass=1), total)
    resident = single.offload == "none" or (single.offload, job.device) == ("host", "cpu")
    if resident and not job.is_ipu:
        return 1
    most = min(count, _PASS_TOKENS // (job.micro_batch_size * job.sequence_length))
    # A size that does not divide the count would fill the last pass with padding.
    for size in (size for size in range(most, 1, -1) if count % size == 0):
        larger = replace(job, offload=single.offload, micro_batches_per_pass=size)
        if not excess(_fastest(larger, total), total):
            return size
    return 1
