"""What can run on an IPU pod, whatever its memory."""

import math
from typing import Iterator, List, Tuple

from podtune.planning.workload import Change, Workload

_MOST_IPUS = 256


def obstacles(work: Workload) -> Iterator[str]:
    """Yield a sentence for each reason why the job cannot run on its pod."""
    if not work.on_pod:
        return
    takes = f"--tp {work.tp} x --dp {work.dp} takes {work.replicas:,} IPUs"
    if work.ipus and work.replicas > work.ipus:
        yield f"This job cannot run: {takes}, and the pod has only {work.ipus:,}."
    elif work.replicas_per_process != _rounded_up(work.replicas_per_process):
        yield f"This job cannot run: {takes}, and the SDK needs a power of two in each process."
    if work.weight_bits == 4 and work.precision == "float32":
        yield "This job cannot run: on IPUs, --quantize int4 needs float16, not float32."


def other_layouts(work: Workload) -> List[Change]:
    """List the changes of tp and dp that can run on the job's pod, the nearest first."""
    counts = _powers_of_two(_pod_size(work)) if work.on_pod else []
    return [change for change in _layouts(work, counts) if change]


def larger_pods(work: Workload) -> Iterator[List[Change]]:
    """For each larger pod, from the smallest, the layouts that fill it."""
    for ipus in _powers_of_two(_MOST_IPUS) if work.on_pod else []:
        if ipus > _pod_size(work):
            yield [{"ipus": ipus, **change} for change in _layouts(work, [ipus])]


def _layouts(work: Workload, counts: List[int]) -> Iterator[Change]:
    """Yield each tp and dp that takes one of these counts of IPUs, the nearest first."""

    def distance(layout: Tuple[int, int]) -> Tuple[float, ...]:
        tp, dp = layout
        ratios = (tp * dp / work.replicas, tp / work.tp)
        return ((tp != work.tp) + (dp != work.dp), *(abs(math.log2(ratio)) for ratio in ratios))

    layouts = [
        (tp, count // tp)
        for count in counts
        for tp in _powers_of_two(min(count, work.shape.most_shards))
        if count % work.hosts == 0
    ]
    for tp, dp in sorted(layouts, key=distance):
        # A host's processes must share its replicas evenly.
        flags = {"tp": tp, "dp": dp, "instances": math.gcd(work.instances, tp * dp // work.hosts)}
        yield {name: value for name, value in flags.items() if value != getattr(work, name)}


def _pod_size(work: Workload) -> int:
    """Return `--ipus`. Without it, a job may take any number."""
    return work.ipus or _MOST_IPUS


def _rounded_up(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _powers_of_two(most: int) -> List[int]:
    return [1 << shift for shift in range(most.bit_length())]
