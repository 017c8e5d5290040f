"""`podtune plan`: a job's layout and memory, from its model's config alone."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict, Tuple
from podtune.console import printable
from podtune.device import Device, choose_device, scratch_root
from podtune.errors import InputError
from podtune.model_files.adapter import LoRAFlags, with_lora
from podtune.model_files.repository import open_repository
from podtune.model_files.source import locate, read_config
from podtune.place import is_first_process, require_fit
from podtune.settings import PlanSettings
from podtune.planning.choose import job_of, typical_length
from podtune.planning.workload import Job
from podtune.planning.needs import UNKNOWN_MACHINE, Machine, this_machine
from podtune.planning.report import as_text, report


_USUAL_PRECISIONS = {"cpu": "float32", "cuda": "bfloat16", "ipu_hw": "float16"}


def run(settings: PlanSettings) -> None:
    found = plan(settings)
    if is_first_process():
        print(json.dumps(found) if settings.json else printable(as_text(found)))


def plan(settings: PlanSettings) -> Dict[str, Any]:
    """What `--json` prints."""
    device, machine = _device_and_machine(settings)
    found = report(_job(settings, device, machine), machine)
    return {"model": settings.model, "shape": settings.shape, **found}


def _device_and_machine(settings: PlanSettings) -> Tuple[Device, Machine]:
    try:
        device = choose_device(settings.device, "auto", quantize=settings.quantize)
    except InputError:  # The job will run elsewhere, so this machine's memory says nothing.
        device = Device(settings.device, _USUAL_PRECISIONS[settings.device])
        machine = UNKNOWN_MACHINE
    else:
        output = Path(settings.output or ".")
        machine = this_machine(device.name, scratch_root(settings.scratch_dir), output)
    if device.is_ipu and settings.precision == "bfloat16":
        raise InputError("IPUs have no bfloat16. Use --precision float16 or float32.")
    if device.is_ipu and settings.offload == "disk":
        raise InputError(f"--offload disk is for cpu and cuda, not {device.name}.")
    if settings.precision != "auto":
        device = replace(device, precision=settings.precision)
    return device, machine


def _job(settings: PlanSettings, device: Device, machine: Machine) -> Job:
    hf_config, generation_config = _configs(settings)
    config = device.model_config(hf_config, settings.tp, settings.dropout)
    given: Dict[str, Any] = {"training": settings.job == "finetune"}
    given["scoring"] = settings.job == "evaluate"
    length = settings.row_length(config.max_positions)
    if settings.job == "generate":
        beams = settings.num_beams or generation_config.get("num_beams")
        given["num_beams"] = beams if isinstance(beams, int) and beams > 0 else 1
        length = settings.sequence_length or typical_length(config, None)
    elif given["training"] and settings.lora_rank:
        lora = LoRAFlags(
            settings.lora_rank, settings.lora_alpha, settings.lora_targets, settings.lora_dropout
        )
        config = with_lora(lora, config)
    instances = settings.instances or _default_instances(settings, device, machine)
    require_fit(settings, instances, local_processes=1)  # The GPUs may be on another host.
    return job_of(settings, config, device, instances, sequence_length=length, **given)


def _default_instances(settings: PlanSettings, device: Device, machine: Machine) -> int:
    """One process for each GPU. Where there are none, the plan is for a GPU for each replica."""
    replicas = settings.tp * settings.dp
    most = (machine.gpus or replicas) if device.name == "cuda" else 1
    return max(count for count in range(1, most + 1) if replicas % count == 0)


def _configs(settings: PlanSettings) -> Tuple[Dict[str, Any], Dict[str, Any]]:
    """The model's, and that of its generation."""
    if not settings.shape:
        location = locate(settings.model, settings.revision, settings.base_model)
        return location.read_config(), location.read_generation_config()
    path = Path(settings.shape)
    if not path.is_file():
        raise InputError(f"--shape {path} is not a file. Give a model's config.json.")
    hf_config = read_config(open_repository("--shape", str(path.parent)), path.name)
    return hf_config, hf_config
