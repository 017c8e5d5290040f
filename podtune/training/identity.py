"""What makes a run the run that it is: to its later self, and to the job's other processes."""

import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Iterator, List, Optional

from podtune.atomic import digest
from podtune.errors import InputError
from podtune.settings import FinetuneSettings
from podtune.settings.declared import LOCAL, MODEL_NAMES
from podtune.training.manifest import Checkpoint, State
from podtune.training.plan import Plan
from podtune.training.tensors import saved_config

# Any setting that is not listed here must stay as it was, so a new one is safe by default.
_FREE = (
    *("tp", "dp", "device", "precision", "offload", "recompute", "attention_serialisation"),
    *("micro_batch_size", "micro_batches_per_pass", "sequence_parallel", "steps", "epochs"),
    *("save_every", "keep_checkpoints", "save_precision", "dry_run", "eval_every"),
    *("ipus", "ipu_memory", "remote_memory", "half_partials", "remote_code_load"),
)


def starting_state(plan: Plan, earlier: Optional[State]) -> State:
    """A new run's lacks the fingerprint of the weights, which may yet have to be downloaded."""
    fingerprints = {
        "tokenizer": digest(plan.start.source.tokenizer.get_vocab()),
        "data": plan.training.digest,
    }
    if plan.validation is not None:
        fingerprints["eval_data"] = plan.validation.digest
    settings = {name: value for name, value in asdict(plan.settings).items() if name not in LOCAL}
    if earlier is None:
        return State(settings, fingerprints, plan.steps)
    settings.update(
        {name: earlier.settings.get(name) for name in MODEL_NAMES}
    )  # Where the run began.
    fingerprints = {**earlier.fingerprints, **fingerprints}
    counters = dict(earlier.counters)
    if earlier.settings["precision"] != plan.device.precision:
        del counters["loss_scale"]  # That of float32 would let float16's gradients underflow.
    return replace(
        earlier, settings=settings, fingerprints=fingerprints, steps=plan.steps, counters=counters
    )


def require_same_run(plan: Plan, now: State, checkpoint: Optional[Checkpoint]) -> None:
    assert checkpoint is not None
    differences = [*_changed_settings(now, checkpoint.state), *_changed_model(plan, checkpoint)]
    before = checkpoint.state.fingerprints
    if now.fingerprints["tokenizer"] != before["tokenizer"]:
        differences.append("--tokenizer has another vocabulary")
    # Several of the above change the examples too, and then the data is not to blame.
    if not differences and now.fingerprints["data"] != before["data"]:
        differences.append(f"--data {plan.given.data} holds other examples, or in another order")
    if differences:
        raise InputError(
            f"Cannot resume {checkpoint.folder}, since this would be a different run: "
            f"{'; '.join(differences)}. Put that back, or start a new run from the checkpoint's "
            "weights: give it as --model, with a new --output."
        )
    if "eval_data" in before and now.fingerprints["eval_data"] != before["eval_data"]:
        raise InputError(
            f"--eval_data {plan.given.eval_data} holds other examples than {checkpoint.folder} was "
            "validated on, so the losses could not be compared. Put them back, or leave "
            "--eval_data out and use `podtune evaluate` afterwards."
        )
    if plan.steps < checkpoint.state.step:
        flag = "--steps" if plan.given.steps else "--epochs"
        raise InputError(
            f"{flag} ends the run at step {plan.steps}, but {checkpoint.folder} is past that. "
            f"Give --steps {checkpoint.state.step} or more."
        )


def _changed_settings(now: State, before: State) -> Iterator[str]:
    for setting in fields(FinetuneSettings):
        name = setting.name
        if name not in LOCAL + MODEL_NAMES + _FREE:
            old, new = before.settings.get(name, setting.default), now.settings[name]
            if digest(old) != digest(new):  # JSON has no tuples.
                yield f"--{name} was {_spelt(old)} and is now {_spelt(new)}"


def _spelt(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return ",".join(value) or "not given"
    if isinstance(value, str):
        return value if value.isalnum() else repr(value)
    return "not given" if value is None else str(value).lower()


def _changed_model(plan: Plan, checkpoint: Checkpoint) -> List[str]:
    """Configs are compared as translated, since their spelling varies with Transformers."""
    settings, saved = plan.given, checkpoint.state
    config = plan.device.model_config(saved_config(checkpoint), 1, settings.dropout)
    before = vars(replace(plan.config, execution=config.execution, lora=None))
    changed = [name for name, value in vars(config).items() if value != before[name]]
    if changed:
        return [f"--model {settings.model} differs in {', '.join(changed)}"]

    is_same_name = all(saved.settings[n] == getattr(settings, n) for n in ("model", "revision"))
    is_own_result = os.path.isdir(settings.model) and (
        Path(settings.output).resolve() in Path(settings.model).resolve().parents
    )
    # LoRA's frozen weights have a stricter check, and a start from scratch took none.
    if is_same_name or is_own_result or settings.lora_rank or settings.from_scratch:
        return []
    try:
        is_same = plan.start.fingerprint() == saved.fingerprints["weights"]
    except InputError:
        return []  # A resume needs no weights but the checkpoint's.
    earlier = saved.settings["model"]
    return [] if is_same else [f"--model {settings.model} has other weights than {earlier} had"]
