"""The body of `podtune verify`: a report on standard output, and an error after a mismatch."""

import json
import math
from typing import Dict, List

import torch

from modelling import ModelConfig, checkpoint_shapes
from podtune.console import printable, stderr
from podtune.device import Device, choose_device, scratch_root
from podtune.errors import InputError, RunError
from podtune.files.source import open_model
from podtune.place import find_place
from podtune.planning.advice import shortages
from podtune.planning.choices import job_of
from podtune.planning.machine import Machine, this_machine
from podtune.planning.needs import amount
from podtune.settings import VerifySettings
from podtune.verification.comparison import Comparison
from podtune.verification.reference import Reference
from podtune.verification.report import Report, describe
from podtune.verification.sample import Sample, draw_sample

#: The reference reads each weight five times, and our side once.
_PASSES = 6


def run(settings: VerifySettings) -> None:
    report = verify(settings)
    print(
        json.dumps(report.as_json()) if settings.json else printable(report.as_text()), flush=True
    )
    if report.departure:
        raise RunError(describe(report.departure))


def verify(settings: VerifySettings) -> Report:
    _require_one_copy(settings)
    # Offloading a whole model for one step is too slow and large to do unasked.
    offload = "none" if settings.offload == "auto" else settings.offload
    device = choose_device(settings.device, settings.precision, offload, settings.scratch_dir)
    source = open_model(settings.model, settings.revision, settings.tokenizer, settings.base_model)
    config = device.model_config(source.hf_config, settings.tp, dropout=0.0)
    sample = draw_sample(source, config, settings.sequence_length, settings.seed)
    weights = source.weights(config)

    machine = this_machine(device.name, scratch_root(settings.scratch_dir))
    too_large = _programs_too_large(settings, config, device, sample, machine)
    notes = _note_on_reference(config, machine) + list(too_large.values())
    for note in notes:
        stderr.print(note)

    with weights.reading("Comparing layers", passes=_PASSES) as read:
        sequences = torch.from_numpy(sample.sequences)
        sources = None if sample.sources is None else torch.from_numpy(sample.sources)
        reference = Reference(source.hf_config, config.family.head, read, sequences, sources)
        comparison = Comparison(config, device, sample, reference)
        comparison.layers(read)
    if "generate" not in too_large:
        comparison.generation(weights)
    if "finetune" not in too_large:
        comparison.training(weights)
    layout = (device.name, device.precision, settings.tp)
    return Report(source.name, *layout, sequences.shape[1], comparison.checks, notes)


def _require_one_copy(settings: VerifySettings) -> None:
    for flag, value in (("--dp", settings.dp), ("--instances", settings.instances or 1)):
        if value > 1:
            raise InputError(
                f"verify runs one copy of the model in one process, so {flag} {value} cannot be "
                f"checked. Give {flag} 1."
            )
    place = find_place()
    if place.processes > 1:
        raise InputError(f"verify runs in one process. Start it without {place.launcher}.")


def _note_on_reference(config: ModelConfig, machine: Machine) -> List[str]:
    whole = 2 * 4 * sum(map(math.prod, checkpoint_shapes(config).values()))
    if machine.free.host is None or whole <= machine.free.host:
        return []
    return [
        f"Transformers would need {amount(whole)} for all the weights and gradients in float32, "
        f"and {amount(machine.free.host)} is available. Both sides hold one layer at a time, "
        "read afresh from the model's files, so every layer is still compared."
    ]


def _programs_too_large(
    settings: VerifySettings, config: ModelConfig, device: Device, sample: Sample, machine: Machine
) -> Dict[str, str]:
    """A note on each command whose program, which holds the whole model, would not fit."""
    count, length = sample.sequences.shape
    extents = {"generate": (count, length), "finetune": (1, count * length)}
    notes = {}
    for command, (rows, tokens) in extents.items():
        sizes = {"training": command == "finetune", "batch_size": rows, "sequence_length": tokens}
        job = job_of(settings, config, device, 1, offload=device.offload, recompute=False, **sizes)
        lacking = shortages(job, machine)
        if lacking:
            notes[command] = f"The program of `podtune {command}` is not checked. {lacking[0]}"
    return notes
