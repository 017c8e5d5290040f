"""The body of `podtune verify`: a report on standard output, and an error after a mismatch."""

import json
import math
from typing import Dict, List, Tuple
import torch
from modelling import ModelConfig, checkpoint_shapes
from podtune import launch
from podtune.distributed.cluster import join
from podtune.console import printable, stderr
from podtune.device import Device, device_of, scratch_root
from podtune.errors import RunError
from podtune.fingerprints import of_model
from podtune.model_files.source import ModelSource, open_model
from podtune.place import is_first_process
from podtune.planning.choose import shortages
from podtune.planning.choose import job_of
from podtune.planning.needs import Machine, this_machine
from podtune.planning.needs import amount
from podtune.settings import VerifySettings
from podtune.verification.checks import Check, worst
from podtune.verification.comparison import Comparison
from podtune.verification.reference import Reference
from podtune.verification.report import Report, describe
from podtune.verification.sample import Sample, draw_sample


#: The reference reads each weight five times, and our side once.
_PASSES = 6
_LAYOUT = ("tp", "dp", "offload", "sequence_length", "seed")


def run(settings: VerifySettings) -> None:
    report = verify(settings)
    if is_first_process():
        text = json.dumps(report.as_json()) if settings.json else printable(report.as_text())
        print(text, flush=True)
    if report.departure:
        raise RunError(describe(report.departure))


def verify(settings: VerifySettings) -> Report:
    """Each process has a reference of its own, and all get the same report."""
    if launch.needs_launch(settings):
        return Report.from_values(launch.run("verify", settings))
    cluster = join(settings)
    device, source, config, sample = cluster.on_all(lambda: _open(settings))
    weights = cluster.on_all(lambda: source.weights(config))
    if cluster.count > 1:
        flags = {f"--{name}": getattr(settings, name) for name in _LAYOUT}
        flags.update({"--device": device.name, "--precision": device.precision})
        content = {**of_model(source), "the model's weights": cluster.on_all(weights.fingerprint)}
        cluster.require_same({**flags, **content})

    machine = this_machine(device.name, scratch_root(settings.scratch_dir))
    too_large = cluster.on_first(
        lambda: _programs_too_large(settings, config, device, sample, machine, cluster.local_count)
    )
    notes = cluster.on_first(lambda: _note_on_reference(config, machine)) + list(too_large.values())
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
    checks = [worst(Check(*c) for c in each) for each in zip(*cluster.gather(comparison.checks))]
    layout = (device.name, device.precision, settings.tp, settings.dp, cluster.count)
    return Report(source.name, *layout, sequences.shape[1], checks, notes)


def _open(settings: VerifySettings) -> Tuple[Device, ModelSource, ModelConfig, Sample]:
    # Offloading a whole model for one step is too slow and large to do unasked.
    offload = "none" if settings.offload == "auto" else settings.offload
    device = device_of(settings).with_offload(offload, settings.scratch_dir)
    source = open_model(settings.model, settings.revision, settings.tokenizer, settings.base_model)
    config = device.model_config(source.hf_config, settings.tp, dropout=0.0, dp=settings.dp)
    sample = draw_sample(source, config, settings.sequence_length, settings.seed)
    return device, source, config, sample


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
    settings: VerifySettings,
    config: ModelConfig,
    device: Device,
    sample: Sample,
    machine: Machine,
    local: int,
) -> Dict[str, str]:
    """A note on each command whose program, which holds the whole model, would not fit."""
    count, length = sample.sequences.shape
    extents = {"generate": (count, length), "finetune": (settings.dp, count * length)}
    notes = {}
    for command, (rows, tokens) in extents.items():
        sizes = {"training": command == "finetune", "batch_size": rows, "sequence_length": tokens}
        job = job_of(
            settings, config, device, local, offload=device.offload, recompute=False, **sizes
        )
        lacking = shortages(job, machine)
        if lacking:
            notes[command] = f"The program of `podtune {command}` is not checked. {lacking[0]}"
    return notes
