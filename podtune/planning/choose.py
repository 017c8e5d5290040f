"""Choose what the user left unset, and advise on what to change when a job will not fit."""

import math
from dataclasses import replace
from itertools import chain
from typing import Callable, Iterator, List, NamedTuple, Optional, Sequence

from podtune.planning.needs import Machine, Need, Room, amount, excess, needs
from podtune.planning.pod import larger_pods, obstacles, other_layouts
from podtune.planning.workload import Change, Workload

_MICRO_BATCH_TOKENS = 1024
_PASS_TOKENS = 2**15  # enough arithmetic to hide loading the weights, even on a GPU
_OFFLOADS = {"cpu": ["none", "disk"], "cuda": ["none", "host", "disk"]}
_MOST_HOSTS = 64
_SHORTEST_SEQUENCE = 64
_ADVISED_LORA_RANK = 8
_LAYOUT = ("tp", "dp", "instances", "hosts", "ipus")


def resolve_auto(work: Workload, machine: Machine) -> Workload:
    """Pick the offload, recomputation and micro-batch size that the user left unset.

    The first two are the fastest that fit in the memory now free, or else that come nearest.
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
    """List the allowed offloads and recomputations, from the fastest to the most frugal."""
    offloads = _OFFLOADS.get(work.device, ["none"]) if work.offload == "auto" else [work.offload]
    recomputes = (
        [False, True] if work.training and work.recompute is None else [bool(work.recompute)]
    )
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


def shortages(work: Workload, machine: Machine) -> List[str]:
    """Say why the job cannot run, and which places have too little room."""
    return list(obstacles(work)) + [
        f"This job needs about {amount(need.size)} of {need.description}, "
        f"which {'is more than' if need.size > need.room else 'leaves too little to spare of'} "
        f"the {amount(need.room)} available."
        for need in needs(resolve_auto(work, machine), machine.free)
        if need.room is not None and need.load > 1
    ]


def changes_that_fit(work: Workload, machine: Machine) -> List[Change]:
    """Return the mildest change of each kind that fits, else a combination, else a larger pod."""

    def fits(change: Change) -> bool:
        changed = work.changed(change)
        return not any(obstacles(changed)) and not excess(
            resolve_auto(changed, machine), machine.free
        )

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
    flags = "; ".join(map(as_flags, changes))
    if "ipus" in changes[0]:
        return f"It needs more IPUs. As a last resort, it would fit on a larger pod with {flags}."
    return f"It would fit with {'any one of these: ' * (len(changes) > 1)}{flags}."


def as_flags(change: Change) -> str:
    """A change as its flags."""
    flags = [f"--{name} {str(value).lower()}" for name, value in change.items() if name != "hosts"]
    hosts = [f"{change['hosts']} such hosts"] if "hosts" in change else []
    return " on ".join(filter(None, [" ".join(flags), *hosts]))


def _kinds(work: Workload, machine: Machine) -> Iterator[List[Change]]:
    """Yield each kind of change, from mild to severe. Those that alter the result come last."""
    resolved = resolve_auto(work, machine)
    yield [{"recompute": True}] if work.training and work.recompute is False else []
    could_share = work.training and work.tp > 1 and not work.sequence_parallel
    yield [{"sequence_parallel": True}] if could_share else []
    yield [{"offload": "auto"}] if work.offload != "auto" and not work.is_ipu else []
    if work.training:
        # What was asked for, since a smaller dp may no longer cut it short.
        per_pass = work.micro_batches_per_pass or resolved.micro_batches_per_pass
        yield _halving("micro_batches_per_pass", per_pass)
        yield _halving("micro_batch_size", resolved.micro_batch_size)
        pieces = (work.attention_serialisation * factor for factor in (2, 4, 8))
        yield [{"attention_serialisation": n} for n in pieces if work.sequence_length % n == 0]
        yield [{"keep_checkpoints": 1}] if work.keep_checkpoints > 1 else []
    elif work.scoring:
        yield _halving("micro_batch_size", resolved.micro_batch_size)
    else:
        yield _shorter_contexts(work)
        yield _halving("batch_size", work.batch_size)
    on_more_gpus = list(_more_gpus(work, machine))
    yield on_more_gpus
    if work.precision == "float32":
        yield [{"precision": "float16" if work.is_ipu else "bfloat16"}]
    if work.training:
        yield _halving("sequence_length", work.sequence_length, _SHORTEST_SEQUENCE)
    if work.shape.config.lora or not work.training:
        coarser = (bits for bits in (8, 4) if bits < (work.weight_bits or 16))
        yield [{"quantize": f"int{bits}"} for bits in coarser]
    could_adapt = work.training and not (work.shape.config.lora or work.from_scratch)
    yield [{"lora_rank": _ADVISED_LORA_RANK}] if could_adapt else []
    yield _halving("num_beams", work.num_beams)
    yield list(_more_hosts(work, on_more_gpus[-1] if on_more_gpus else {}))


def _halving(name: str, value: Optional[int], least: int = 1) -> List[Change]:
    halves = ((value or 0) >> shift for shift in range(1, (value or 0).bit_length()))
    return [{name: half} for half in halves if half >= least]


def _shorter_contexts(work: Workload) -> List[Change]:
    """List lower limits, none of which cuts the job's own sequences short."""
    least = work.sequence_length
    halves = _halving("max_context", work.context, least + 1)
    return [*halves, {"max_context": least}] if least < work.context else []


def _more_gpus(work: Workload, machine: Machine) -> Iterator[Change]:
    """Yield wider splits over this host's GPUs. On one device, splitting saves nothing."""
    tp = 2 * work.tp
    while work.hosts == 1 and tp <= work.shape.most_shards and tp * work.dp <= machine.gpus:
        yield {"tp": tp, "instances": tp * work.dp}
        tp *= 2


def _more_hosts(work: Workload, on_all_gpus: Change) -> Iterator[Change]:
    """Yield wider splits over further hosts, each of which holds as many shards as this one can."""
    tp, factor = on_all_gpus.get("tp", work.tp), 2
    while work.device in ("cpu", "cuda") and work.hosts * factor <= _MOST_HOSTS:
        if tp * factor <= work.shape.most_shards:
            yield {**on_all_gpus, "tp": tp * factor, "hosts": work.hosts * factor}
        factor *= 2


def _without_needless(change: Change, fits: Callable[[Change], bool]) -> Change:
    for name in [name for name in change if name not in _LAYOUT]:
        rest = {key: value for key, value in change.items() if key != name}
        change = rest if fits(rest) else change
    return change


class Choices(NamedTuple):
    offload: str = "none"
    recompute: bool = False
    micro_batch_size: int = 1
    micro_batches_per_pass: int = 1
    notes: Sequence[str] = ()  # on what was chosen, and why
    warnings: Sequence[str] = ()  # that the job will not fit, and what would
    memory: Sequence[str] = ()  # how much is needed in each place


def choose(work: Workload, machine: Machine) -> Choices:
    """Resolve the open choices, with what to tell the user about them."""
    resolved = resolve_auto(work, machine)
    lacking = shortages(work, machine)
    if lacking:
        lacking.append(advice(changes_that_fit(work, machine)))
    return Choices(
        resolved.offload,
        bool(resolved.recompute),
        resolved.micro_batch_size or 1,
        resolved.micro_batches_per_pass or 1,
        notes(work, resolved, machine),
        [" ".join(lacking)] if lacking else [],
        [_describe(need) for need in needs(resolved, machine.free) if need.size],
    )


def _describe(need: Need) -> str:
    room = "" if need.room is None else f", with {amount(need.room)} available"
    return f"about {amount(need.size)} of {need.description}{room}"


def notes(work: Workload, resolved: Workload, machine: Machine) -> List[str]:
    """Explain any automatic choice that costs speed."""
    offloads = work.offload == "auto" and resolved.offload != "none"
    chosen = [f"--offload {resolved.offload}"] * offloads
    chosen += ["--recompute true"] * (work.recompute is None and bool(resolved.recompute))
    if not chosen:
        return []
    offload = "none" if work.offload == "auto" else work.offload
    fastest = replace(resolved, offload=offload, recompute=bool(work.recompute))
    room = Room(machine.free.host, machine.free.accelerator)
    need = max(needs(fastest, room), key=lambda need: need.load)
    return [
        f"Chose {' and '.join(chosen)}. The job would otherwise need about {amount(need.size)} "
        f"of {need.description}, and {amount(need.room or 0)} is available."
    ]
