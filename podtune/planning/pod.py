"""What can run on an IPU pod, whatever its memory."""

import math
from typing import Iterator, List, Tuple

from .job import Change, Job

_MOST_IPUS = 256


def obstacles(job: Job) -> Iterator[str]:
    """A sentence for each reason why the job cannot run on its pod."""
    if not job.on_pod:
        return
    takes = f"--tp {job.tp} x --dp {job.dp} takes {job.replicas:,} IPUs"
    if job.ipus and job.replicas > job.ipus:
        yield f"This job cannot run: {takes}, and the pod has only {job.ipus:,}."
    elif job.replicas != _rounded_up(job.replicas):
        yield f"This job cannot run: {takes}, and the SDK needs a power of two."
    if job.weight_bits == 4 and job.precision == "float32":
        yield "This job cannot run: on IPUs, --quantize int4 needs float16, not float32."


def other_layouts(job: Job) -> List[Change]:
    """The changes of tp and dp that can run on the job's pod, the nearest first."""
    counts = _powers_of_two(_pod_size(job)) if job.on_pod else []
    return [change for change in _layouts(job, counts) if change]


def larger_pods(job: Job) -> Iterator[List[Change]]:
    """For each larger pod, from the smallest, the layouts that fill it."""
    for ipus in _powers_of_two(_MOST_IPUS) if job.on_pod else []:
        if ipus > _pod_size(job):
            yield [{"ipus": ipus, **change} for change in _layouts(job, [ipus])]


def _layouts(job: Job, counts: List[int]) -> Iterator[Change]:
    """Each way to use one of these counts of IPUs, as the flags that differ from the job's."""

    def distance(layout: Tuple[int, int]) -> Tuple[float, ...]:
        tp, dp = layout
        ratios = (tp * dp / job.replicas, tp / job.tp)
        return ((tp != job.tp) + (dp != job.dp), *(abs(math.log2(ratio)) for ratio in ratios))

    layouts = [
        (tp, count // tp)
        for count in counts
        for tp in _powers_of_two(min(count, job.shape.most_shards))
        if count % job.hosts == 0
    ]
    for tp, dp in sorted(layouts, key=distance):
        # A host's processes must share its replicas evenly.
        flags = {"tp": tp, "dp": dp, "instances": math.gcd(job.instances, tp * dp // job.hosts)}
        yield {name: value for name, value in flags.items() if value != getattr(job, name)}


def _pod_size(job: Job) -> int:
    """Without --ipus, as many as the SDK would ask for."""
    return job.ipus or _rounded_up(job.replicas)


def _rounded_up(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _powers_of_two(most: int) -> List[int]:
    return [1 << shift for shift in range(most.bit_length())]
