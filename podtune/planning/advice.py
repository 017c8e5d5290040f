"""What to change when a job will not fit. Each change offered has been planned, and fits."""

from dataclasses import replace
from itertools import chain
from typing import Callable, Iterator, List, Optional

from .defaults import settle
from .job import Change, Job
from .machine import Machine
from .needs import amount, excess, needs
from .pod import larger_pods, obstacles, other_layouts

_MOST_HOSTS = 64
_SHORTEST_SEQUENCE = 64
_LAYOUT = ("tp", "dp", "instances", "hosts", "ipus")


def shortages(job: Job, machine: Machine) -> List[str]:
    """A sentence for each reason why the job cannot run, and each place with too little room."""
    return list(obstacles(job)) + [
        f"This job needs about {amount(need.size)} of {need.description}, "
        f"which {'is more than' if need.size > need.room else 'leaves too little to spare of'} "
        f"the {amount(need.room)} available."
        for need in needs(settle(job, machine), machine.free)
        if need.room is not None and need.load > 1
    ]


def changes_that_fit(job: Job, machine: Machine) -> List[Change]:
    """The mildest step that suffices of each kind, else several together, else a larger pod."""

    def fits(change: Change) -> bool:
        changed = replace(job, **change)
        return not any(obstacles(changed)) and not excess(settle(changed, machine), machine.free)

    layouts, kinds = other_layouts(job), list(_kinds(job, machine))
    singles = [next(filter(fits, steps), None) for steps in (layouts, *kinds)]
    if any(singles):
        return [change for change in singles if change]
    for pod in ([{}, *layouts], *larger_pods(job)):
        combined: Change = {}
        for step in chain([{}], *kinds):
            combined.update(step)
            for change in filter(fits, ({**layout, **combined} for layout in pod)):
                return [_without_needless(change, fits)]
    return []


def advice(changes: List[Change]) -> str:
    if not changes:
        return "No change of settings makes it fit. It needs more room, or a smaller model."
    flags = "; ".join(map(spelled, changes))
    if "ipus" in changes[0]:
        return f"It needs more IPUs. As a last resort, it would fit on a larger pod with {flags}."
    return f"It would fit with {'any one of these: ' * (len(changes) > 1)}{flags}."


def spelled(change: Change) -> str:
    """A change as its flags."""
    flags = [f"--{name} {str(value).lower()}" for name, value in change.items() if name != "hosts"]
    hosts = [f"{change['hosts']} such hosts"] if "hosts" in change else []
    return " on ".join(filter(None, [" ".join(flags), *hosts]))


def _kinds(job: Job, machine: Machine) -> Iterator[List[Change]]:
    """Each kind of change, in steps from mild to severe. Those that alter the result come last."""
    settled = settle(job, machine)
    yield [{"recompute": True}] if job.training and job.recompute is False else []
    could_share = job.training and job.tp > 1 and not job.sequence_parallel
    yield [{"sequence_parallel": True}] if could_share else []
    yield [{"offload": "auto"}] if job.offload != "auto" and not job.is_ipu else []
    if job.training:
        # What was asked for, since a smaller dp may no longer cut it short.
        per_pass = job.micro_batches_per_pass or settled.micro_batches_per_pass
        yield _halving("micro_batches_per_pass", per_pass)
        yield _halving("micro_batch_size", settled.micro_batch_size)
        pieces = (job.attention_serialisation * factor for factor in (2, 4, 8))
        yield [{"attention_serialisation": n} for n in pieces if job.sequence_length % n == 0]
        yield [{"keep_checkpoints": 1}] if job.keep_checkpoints > 1 else []
    elif job.scoring:
        yield _halving("micro_batch_size", settled.micro_batch_size)
    else:
        yield _halving("batch_size", job.batch_size)
    yield list(_more_gpus(job, machine))
    if job.precision == "float32":
        yield [{"precision": "float16" if job.is_ipu else "bfloat16"}]
    if job.training:
        yield _halving("sequence_length", job.sequence_length, _SHORTEST_SEQUENCE)
    else:
        coarser = (bits for bits in (8, 4) if bits < (job.weight_bits or 16))
        yield [{"quantize": f"int{bits}"} for bits in coarser]
    yield _halving("num_beams", job.num_beams)
    yield list(_more_hosts(job))


def _halving(name: str, value: Optional[int], least: int = 1) -> List[Change]:
    halves = ((value or 0) >> shift for shift in range(1, (value or 0).bit_length()))
    return [{name: half} for half in halves if half >= least]


def _more_gpus(job: Job, machine: Machine) -> Iterator[Change]:
    """Splitting saves memory only where each replica brings its own."""
    tp = 2 * job.tp
    while job.hosts == 1 and tp <= job.shape.most_shards and tp * job.dp <= machine.gpus:
        yield {"tp": tp, "instances": tp * job.dp}
        tp *= 2


def _more_hosts(job: Job) -> Iterator[Change]:
    """Each further host holds its own slice of the state."""
    factor = 2
    while job.device in ("cpu", "cuda") and job.hosts * factor <= _MOST_HOSTS:
        if job.tp * factor <= job.shape.most_shards:
            yield {"tp": job.tp * factor, "hosts": job.hosts * factor}
        factor *= 2


def _without_needless(change: Change, fits: Callable[[Change], bool]) -> Change:
    for name in [name for name in change if name not in _LAYOUT]:
        rest = {key: value for key, value in change.items() if key != name}
        change = rest if fits(rest) else change
    return change
