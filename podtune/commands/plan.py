"""`podtune plan`: a job's layout and memory, from its model's config alone."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict, Optional, Tuple

from modelling import ModelConfig
from podtune.console import printable
from podtune.device import Device, choose_device, scratch_root, sdk_refusal
from podtune.distributed.cluster import default_instances, require_fit
from podtune.errors import InputError
from podtune.job import (
    is_stored_half,
    lora_flags,
    max_context,
    typical_length,
    with_stored_bits,
    workload_of,
)
from podtune.model_files.adapter import with_lora, with_tokens
from podtune.model_files.repository import open_repository
from podtune.model_files.source import Location, locate, open_model, read_config
from podtune.planning.needs import UNKNOWN_MACHINE, Machine, this_machine
from podtune.planning.report import as_text, report
from podtune.planning.workload import Workload
from podtune.settings import PlanSettings
from podtune.training.start import StartOptions, learning_adapter, learning_tokens

_USUAL_PRECISIONS = {"cpu": "float32", "cuda": "bfloat16", "ipu_hw": "float16"}


def run(settings: PlanSettings) -> Dict[str, Any]:
    """Return what `--json` prints."""
    location = None
    if not settings.shape:
        names = settings.model, settings.revision
        location = locate(*names, settings.base_model)
        rounding = location.read_rounding()
        if rounding and location.adapter:
            rounding = open_model(*names, settings.tokenizer, settings.base_model).implied_rounding
        settings = with_stored_bits(settings, rounding)
    device, machine = _device_and_machine(settings)
    found = report(_workload(settings, device, machine, location), machine)
    return {"model": settings.model, "shape": settings.shape, **found}


def show(result: Dict[str, Any], settings: PlanSettings) -> None:
    print(json.dumps(result) if settings.json else printable(as_text(result)))


def _device_and_machine(settings: PlanSettings) -> Tuple[Device, Machine]:
    try:
        device = choose_device(
            settings.device, "auto", "none" if settings.job == "finetune" else settings.quantize
        )
    except InputError:  # The job will run elsewhere, so this machine's memory says nothing.
        device = Device(settings.device, _USUAL_PRECISIONS[settings.device])
        machine = UNKNOWN_MACHINE
    else:
        output = Path(settings.output or ".")
        machine = this_machine(device.name, scratch_root(settings.scratch_dir), output)
    if settings.precision != "auto":
        device = replace(device, precision=settings.precision)
    replace(device, offload=settings.offload).require_possible()
    refusal = sdk_refusal(device, settings.quantize, settings.layout.replicas)
    if refusal and device.name == "ipu_model":  # On a pod, the plan says what would run instead.
        raise InputError(refusal)
    return device, machine


def _workload(
    settings: PlanSettings, device: Device, machine: Machine, location: Optional[Location]
) -> Workload:
    hf_config, generation_config = _read_configs(settings, location)
    device = device.suited_to(hf_config, is_auto=settings.precision == "auto")
    dropout = settings.dropout if settings.job == "finetune" else 0.0
    config = device.model_config(hf_config, settings.tp, dropout)
    context = max_context(config, settings.max_context)
    length, beams = settings.row_length(config.max_positions), 1
    if settings.job == "generate":
        asked = settings.num_beams or generation_config.get("num_beams")
        beams = asked if isinstance(asked, int) and asked > 0 else 1
        length = settings.sequence_length or min(context, typical_length(config, None))
        context = settings.max_context or max(context, length)
        length = min(length, context)
    elif settings.job == "finetune":
        config = _as_trained(settings, device, config, location)
    # Without GPUs here, the plan is for a GPU for each replica.
    gpus = (machine.gpus or settings.layout.replicas) if device.name == "cuda" else 0
    instances = settings.instances or default_instances(settings.layout, gpus)
    require_fit(settings.layout, instances, local_processes=1)  # The GPUs may be on another host.
    sizes = {"instances": instances, "sequence_length": length, "num_beams": beams}
    sizes["is_stored_half"] = is_stored_half(hf_config, location)
    return workload_of(settings.job, settings, config, device, max_context=context, **sizes)


def _as_trained(
    settings: PlanSettings, device: Device, config: ModelConfig, location: Optional[Location]
) -> ModelConfig:
    """Add the run's new tokens and its LoRA. Only the former, or an adapter, need a tokenizer."""
    flags, texts = lora_flags(settings), set(settings.add_tokens)
    if location and (texts or settings.tokenizer or (flags.rank and location.adapter)):
        source = open_model(
            settings.model, settings.revision, settings.tokenizer, settings.base_model
        )
        config = device.model_config(source.hf_config, settings.tp, settings.dropout)
        start = StartOptions(*(getattr(settings, name) for name in StartOptions._fields))
        source, config = learning_tokens(source, config, start)
        return learning_adapter(source, config, flags)[1] if flags.rank else config
    appended = range(config.vocab_size, config.vocab_size + len(texts))
    config = replace(config, vocab_size=appended.stop)
    return with_tokens(with_lora(flags, config), appended, appended.start) if flags.rank else config


def _read_configs(
    settings: PlanSettings, location: Optional[Location]
) -> Tuple[Dict[str, Any], Dict[str, Any]]:
    """Return the model's config and its generation config."""
    if location:
        return location.read_config(), location.read_generation_config()
    assert settings.shape
    path = Path(settings.shape)
    if not path.is_file():
        raise InputError(f"--shape {path} is not a file. Give a model's config.json.")
    hf_config = read_config(open_repository("--shape", str(path.parent)), path.name)
    return hf_config, hf_config
