"""Write a plan as JSON, with sizes in bytes, and as text."""

import math
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Optional

from podtune.console import counted
from podtune.planning.choose import (
    advice,
    as_flags,
    changes_that_fit,
    notes,
    resolve_auto,
    shortages,
)
from podtune.planning.memory import Holders, footprint
from podtune.planning.needs import USABLE, Machine, amount, needs
from podtune.planning.workload import Workload

_GROUPS_SHOWN = 4
_OWN_SETTINGS = {
    "finetune": (
        *("micro_batch_size", "micro_batches_per_pass", "recompute"),
        *("attention_serialisation", "sequence_parallel"),
    ),
    "evaluate": ("micro_batch_size", "quantize"),
    "generate": ("num_beams", "max_context", "quantize"),
}
_SETTINGS = (
    *("device", "precision", "tp", "dp", "instances"),
    *("offload", "batch_size", "sequence_length"),
)
_POD_SETTINGS = ("ipus", "ipu_memory", "remote_memory")


def report(given: Workload, machine: Machine) -> Dict[str, Any]:
    work = resolve_auto(given, machine)
    replica, found = footprint(work, Holders()), needs(work, machine.free)
    lacking = shortages(work, machine)
    changes = changes_that_fit(given, machine) if lacking else []
    names = _SETTINGS + _OWN_SETTINGS[work.command] + _POD_SETTINGS * work.on_pod
    names += ("quantize",) * bool(work.training and work.weight_bits)
    judged = any(need.room is not None for need in found)
    return {
        "job": work.command,
        "family": work.shape.config.family.name,
        "parameters": work.shape.parameters,
        "trained_parameters": work.shape.trained if work.training else 0,
        "lora_rank": lora.rank if (lora := work.shape.config.lora) else 0,
        "settings": {name: getattr(work, name) for name in names},
        "tensor_parallel_groups": work.tensor_parallel_groups,
        "data_parallel_groups": work.data_parallel_groups,
        "replica": {**replica.buffers, "working": replica.working},
        "needs": {
            need.place: {
                "description": need.description,
                "bytes": need.size,
                "available": need.room,
                "parts": need.parts,
            }
            for need in found
        },
        "fits": not lacking if judged else None,
        "notes": notes(given, work, machine),
        "shortages": lacking,
        "changes": [as_flags(change) for change in changes],
        "advice": advice(changes) if lacking else None,
    }


def as_text(plan: Mapping[str, Any]) -> str:
    sizes = list(_sizes("each replica, if alone", plan["replica"], None))
    for need in plan["needs"].values():
        sizes += _sizes(need["description"], need["parts"], need["available"])
    paragraphs = [_heading(plan), sizes, [*plan["notes"], *_verdict(plan)]]
    return "\n\n".join("\n".join(lines) for lines in paragraphs)


def _heading(plan: Mapping[str, Any]) -> Iterator[str]:
    settings = plan["settings"]
    tp, dp, instances, rows = (settings[name] for name in ("tp", "dp", "instances", "batch_size"))
    length = counted(settings["sequence_length"], "token")
    model = plan["model"] + (f", as in {Path(plan['shape']).name}" if plan["shape"] else "")
    yield f"Model   {model}: {plan['family']}, {counted(plan['parameters'], 'parameter')}"
    if plan["lora_rank"]:
        yield f"        LoRA of rank {plan['lora_rank']} trains {plan['trained_parameters']:,} more"
    yield (
        f"Job     {plan['job']} on {settings['device']} in {settings['precision']}, "
        f"offload {settings['offload']}"
    )
    if "ipus" in settings:
        yield _pod(*(settings[name] for name in _POD_SETTINGS))
    yield (
        f"Layout  tp {tp} x dp {dp}: {counted(tp * dp, 'replica')} "
        f"in {instances} process{'es' * (instances > 1)}"
    )
    if tp > 1:
        yield f"        tensor-parallel groups {_groups(plan['tensor_parallel_groups'])}"
    if dp > 1:
        yield f"        data-parallel groups {_groups(plan['data_parallel_groups'])}"
    if plan["job"] == "generate":
        beams = f", with {settings['num_beams']} beams each" if settings["num_beams"] > 1 else ""
        yield f"Batch   {counted(rows, 'sequence')} of up to {length}{beams}"
        yield f"        max_context {settings['max_context']}"
        yield from [f"        quantize {settings['quantize']}"] * (settings["quantize"] != "none")
        return
    yield f"Batch   {counted(rows, 'row')} of {length}, {math.ceil(rows / dp)} for each replica"
    names = dict.fromkeys([*_OWN_SETTINGS[plan["job"]], *settings.keys() & {"quantize"}])
    own = [f"{name} {str(settings[name]).lower()}" for name in names]
    yield from (f"        {', '.join(line)}" for line in (own[:3], own[3:]) if line)


def _pod(ipus: Optional[int], on_chip: float, remote: Optional[float]) -> str:
    count = counted(ipus, "IPU") if ipus else "as many IPUs as the job takes"
    beside = f"{remote:g} GB of remote memory" if remote else "enough remote memory"
    return f"Pod     {count}, each assumed to have {on_chip:g} MB on the chip and {beside}"


def _groups(groups: List[List[int]]) -> str:
    def some(items: List[Any]) -> List[str]:
        shown = items if len(items) <= _GROUPS_SHOWN else [*items[:2], "...", items[-1]]
        return list(map(str, shown))

    return " ".join(some([f"[{' '.join(some(group))}]" for group in groups]))


def _sizes(title: str, parts: Mapping[str, int], available: Optional[int]) -> Iterator[str]:
    room = "" if available is None else f" of {amount(available)} available"
    yield f"{title[0].upper() + title[1:]:30}{amount(sum(parts.values())):>10}{room}"
    yield from (f"  {name:28}{amount(size):>10}" for name, size in parts.items())


def _verdict(plan: Mapping[str, Any]) -> List[str]:
    if plan["fits"] is None:
        lines = [f"This machine has no {plan['settings']['device']} device to compare with."]
        if gpu := plan["needs"].get("gpu"):
            offload = ", or with --offload host" * (plan["settings"]["offload"] == "none")
            lines += [
                f"It needs GPUs that each have {amount(gpu['bytes'] / USABLE)} free. "
                f"For smaller ones, plan with a higher --tp{offload}."
            ]
        return lines
    if not plan["fits"]:
        return [*plan["shortages"], plan["advice"]]
    if "ipu" in plan["needs"]:
        return ["The tensors fit on each IPU. Code shares that memory: only compiling can tell."]
    return ["It fits."]
