"""What the commands ask of the plan before they load any weights."""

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

from .advice import advice, changes_that_fit, shortages
from .defaults import settle
from .job import Job
from .machine import Machine, Room, this_machine
from .needs import Need, amount, needs
from .shape import Shape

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
