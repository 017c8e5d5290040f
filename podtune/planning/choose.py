"""Closes the choices that a job's settings leave open."""

import math
from dataclasses import replace
from typing import List
from podtune.planning.workload import Workload
from podtune.planning.needs import Machine, Room
from podtune.planning.needs import excess
from dataclasses import replace
from itertools import chain
from typing import Callable, Iterator, List, Optional
from podtune.planning.workload import Change, Workload
from podtune.planning.needs import Machine
from podtune.planning.needs import amount, excess, needs
from podtune.planning.pod import larger_pods, obstacles, other_layouts
from dataclasses import fields, replace
from typing import Any, List, NamedTuple, Optional
import torch.distributed
from modelling import ModelConfig
from podtune.device import Device, scratch_root
from podtune.settings import (
    DEFAULT_NEW_TOKENS,
    EvaluateSettings,
    FinetuneSettings,
    GenerateSettings,
    ModelSettings,
)
from podtune.planning.workload import Job
from podtune.planning.needs import Machine, Room, this_machine
from podtune.planning.needs import Need, amount, needs
from podtune.planning.workload import Shape


_MICRO_BATCH_TOKENS = 1024
_PASS_TOKENS = 2**15  # enough arithmetic to hide loading the weights, even on a GPU
_OFFLOADS = {"cpu": ["none", "disk"], "cuda": ["none", "host", "disk"]}


def settle(work: Workload, machine: Machine) -> Workload:
    """The fastest way that fits in the memory now free, or else the one that comes nearest.

    Dropout masks depend on the sizes of a micro-batch and a pass. Those two never depend on free
    memory, so that a resumed run continues exactly.
    """
    if work.training or work.scoring:
        rows = work.micro_batch_size or math.ceil(_MICRO_BATCH_TOKENS / work.sequence_length)
        work = replace(work, micro_batch_size=min(rows, work.rows))
    if work.training:
        work = replace(work, micro_batches_per_pass=_pass_size(work, machine.total))
    return _fastest(work, machine.free)


def _fastest(work: Workload, room: Room) -> Workload:
    room = room._replace(output=None, one_disk=False)  # Every way writes the same results.
    return min(_ways(work), key=lambda way: excess(way, room))


def _ways(work: Workload) -> List[Workload]:
    """From the fastest to the most frugal."""
    offloads = _OFFLOADS.get(work.device, ["none"]) if work.offload == "auto" else [work.offload]
    recomputes = [False, True] if work.training and work.recompute is None else [bool(work.recompute)]
    return [replace(work, offload=o, recompute=r) for o in offloads for r in recomputes]


def _pass_size(work: Workload, total: Room) -> int:
    assert work.micro_batch_size
    count = math.ceil(work.rows / work.micro_batch_size)
    if work.micro_batches_per_pass:
        return min(work.micro_batches_per_pass, count)
    single = _fastest(replace(work, micro_batches_per_pass=1), total)
    resident = single.offload == "none" or (single.offload, work.device) == ("host", "cpu")
    if resident and not work.is_ipu:
        return 1
    most = min(count, _PASS_TOKENS // (work.micro_batch_size * work.sequence_length))
    # A size that does not divide the count would fill the last pass with padding.
    for size in (size for size in range(most, 1, -1) if count % size == 0):
        larger = replace(work, offload=single.offload, micro_batches_per_pass=size)
        if not excess(_fastest(larger, total), total):
            return size
    return 1


_MOST_HOSTS = 64
_SHORTEST_SEQUENCE = 64
_LAYOUT = ("tp", "dp", "instances", "hosts", "ipus")


def shortages(work: Workload, machine: Machine) -> List[str]:
    """A sentence for each reason why the job cannot run, and each place with too little room."""
    return list(obstacles(work)) + [
        f"This job needs about {amount(need.size)} of {need.description}, "
        f"which {'is more than' if need.size > need.room else 'leaves too little to spare of'} "
        f"the {amount(need.room)} available."
        for need in needs(settle(work, machine), machine.free)
        if need.room is not None and need.load > 1
    ]


def changes_that_fit(work: Workload, machine: Machine) -> List[Change]:
    """The mildest step that suffices of each kind, else several together, else a larger pod."""

    def fits(change: Change) -> bool:
        changed = replace(work, **change)
        return not any(obstacles(changed)) and not excess(settle(changed, machine), machine.free)

    layouts, kinds = other_layouts(work), list(_kinds(work, machine))
    singles = [next(filter(fits, steps), None) for steps in (layouts, *kinds)]
    if any(singles):
        return [change for change in singles if change]
    for pod in ([{}, *layouts], *larger_pods(work)):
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


def _kinds(work: Workload, machine: Machine) -> Iterator[List[Change]]:
    """Each kind of change, in steps from mild to severe. Those that alter the result come last."""
    settled = settle(work, machine)
    yield [{"recompute": True}] if work.training and work.recompute is False else []
    could_share = work.training and work.tp > 1 and not work.sequence_parallel
    yield [{"sequence_parallel": True}] if could_share else []
    yield [{"offload": "auto"}] if work.offload != "auto" and not work.is_ipu else []
    if work.training:
        # What was asked for, since a smaller dp may no longer cut it short.
        per_pass = work.micro_batches_per_pass or settled.micro_batches_per_pass
        yield _halving("micro_batches_per_pass", per_pass)
        yield _halving("micro_batch_size", settled.micro_batch_size)
        pieces = (work.attention_serialisation * factor for factor in (2, 4, 8))
        yield [{"attention_serialisation": n} for n in pieces if work.sequence_length % n == 0]
        yield [{"keep_checkpoints": 1}] if work.keep_checkpoints > 1 else []
    elif work.scoring:
        yield _halving("micro_batch_size", settled.micro_batch_size)
    else:
        yield _halving("batch_size", work.batch_size)
    yield list(_more_gpus(work, machine))
    if work.precision == "float32":
        yield [{"precision": "float16" if work.is_ipu else "bfloat16"}]
    if work.training:
        yield _halving("sequence_length", work.sequence_length, _SHORTEST_SEQUENCE)
    else:
        coarser = (bits for bits in (8, 4) if bits < (work.weight_bits or 16))
        yield [{"quantize": f"int{bits}"} for bits in coarser]
    yield _halving("num_beams", work.num_beams)
    yield list(_more_hosts(work))


def _halving(name: str, value: Optional[int], least: int = 1) -> List[Change]:
    halves = ((value or 0) >> shift for shift in range(1, (value or 0).bit_length()))
    return [{name: half} for half in halves if half >= least]


def _more_gpus(work: Workload, machine: Machine) -> Iterator[Change]:
    """Splitting saves memory only where each replica brings its own."""
    tp = 2 * work.tp
    while work.hosts == 1 and tp <= work.shape.most_shards and tp * work.dp <= machine.gpus:
        yield {"tp": tp, "instances": tp * work.dp}
        tp *= 2


def _more_hosts(work: Workload) -> Iterator[Change]:
    """Each further host holds its own slice of the state."""
    factor = 2
    while work.device in ("cpu", "cuda") and work.hosts * factor <= _MOST_HOSTS:
        if work.tp * factor <= work.shape.most_shards:
            yield {"tp": work.tp * factor, "hosts": work.hosts * factor}
        factor *= 2


def _without_needless(change: Change, fits: Callable[[Change], bool]) -> Change:
    for name in [name for name in change if name not in _LAYOUT]:
        rest = {key: value for key, value in change.items() if key != name}
        change = rest if fits(rest) else change
    return change


_TYPICAL_PROMPT = 512


class Choices(NamedTuple):
    offload: str
    recompute: bool
    micro_batch_size: int
    micro_batches_per_pass: int
    notes: List[str]  # on what was chosen, and why
    warnings: List[str]  # that the job will not fit, and what would
    memory: List[str]  # how much is needed in each place


def for_finetuning(
    settings: FinetuneSettings,
    config: ModelConfig,
    device: Device,
    sequence_length: int,
    local_processes: int = 1,
) -> Choices:
    job = job_of(
        settings, config, device, local_processes, training=True, sequence_length=sequence_length
    )
    return choose(job, this_machine(device.name, scratch_root(settings.scratch_dir)))


def for_scoring(
    settings: EvaluateSettings,
    config: ModelConfig,
    device: Device,
    sequence_length: int,
    local_processes: int = 1,
) -> Choices:
    given = {"training": False, "scoring": True, "sequence_length": sequence_length}
    job = job_of(settings, config, device, local_processes, **given)
    return choose(job, this_machine(device.name, scratch_root(settings.scratch_dir)))


def for_generation(
    settings: GenerateSettings,
    config: ModelConfig,
    device: Device,
    slots: int,
    local_processes: int = 1,
    beams: int = 1,
) -> Choices:
    """The `slots` count each of a prompt's `beams`."""
    length = typical_length(config, settings.max_new_tokens)
    given = {"training": False, "sequence_length": length, "batch_size": slots // beams}
    job = job_of(settings, config, device, local_processes, num_beams=beams, **given)
    return choose(job, this_machine(device.name, scratch_root(settings.scratch_dir)))


def typical_length(config: ModelConfig, new_tokens: Optional[int]) -> int:
    """The tokens of a prompt and its continuation, before the prompts are known."""
    lengths = (_TYPICAL_PROMPT, new_tokens or DEFAULT_NEW_TOKENS)
    return min(config.max_positions, max(lengths) if config.encoder else sum(lengths))


def job_of(
    settings: ModelSettings, config: ModelConfig, device: Device, local: int, **given: Any
) -> Job:
    """The job of `local` processes on each host. What is `given` overrides the settings."""
    shared = {f.name: getattr(settings, f.name) for f in fields(Job) if hasattr(settings, f.name)}
    shared = {name: value for name, value in shared.items() if value is not None}
    joined = torch.distributed.is_available() and torch.distributed.is_initialized()
    hosts = max(1, torch.distributed.get_world_size() // local) if joined else 1
    shared.update(shape=Shape(config), device=device.name, precision=device.precision)
    return Job(**{**shared, "instances": local, "hosts": hosts, **given})


def choose(job: Job, machine: Machine) -> Choices:
    settled = settle(job, machine)
    lacking = shortages(job, machine)
    if lacking:
        lacking.append(advice(changes_that_fit(job, machine)))
    return Choices(
        settled.offload,
        bool(settled.recompute),
        settled.micro_batch_size or 1,
        settled.micro_batches_per_pass or 1,
        notes(job, settled, machine),
        [" ".join(lacking)] if lacking else [],
        [_describe(need) for need in needs(settled, machine.free) if need.size],
    )


def _describe(need: Need) -> str:
    room = "" if need.room is None else f", with {amount(need.room)} available"
    return f"about {amount(need.size)} of {need.description}{room}"


def notes(job: Job, settled: Job, machine: Machine) -> List[str]:
    """Only a choice that costs speed is worth a line."""
    chosen = [f"--offload {settled.offload}"] * (
        job.offload == "auto" and settled.offload != "none"
    )
    chosen += ["--recompute true"] * (job.recompute is None and bool(settled.recompute))
    if not chosen:
        return []
    offload = "none" if job.offload == "auto" else job.offload
    fastest = replace(settled, offload=offload, recompute=bool(job.recompute))
    need = max(
        needs(fastest, Room(machine.free.host, machine.free.accelerator)),
        key=lambda need: need.load,
    )
    return [
        f"Chose {' and '.join(chosen)}. The job would otherwise need about {amount(need.size)} "
        f"of {need.description}, and {amount(need.room or 0)} is available."
    ]
