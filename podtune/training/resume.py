"""Record a run's settings and fingerprints, and refuse to resume it with different ones.

`settings` is always a plain mapping here, by flag name, as a checkpoint stores it.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict, Iterator, List, Mapping, Optional

from podtune.atomic import digest
from podtune.data.corpus import Corpus
from podtune.data.tally import Event
from podtune.errors import InputError
from podtune.job import Job
from podtune.settings.declared import LOCAL, MODEL_NAMES
from podtune.training.checkpoints import Checkpoint, RunState
from podtune.training.run_folder import RunFolder
from podtune.training.setup import Plan
from podtune.training.start import NEW_TOKENS
from podtune.training.state import saved_config

_Settings = Mapping[str, Any]

# Any setting that is not listed here must stay as it was, so a new one is safe by default.
_MAY_CHANGE = (
    *("tp", "dp", "device", "precision", "offload", "recompute", "attention_serialisation"),
    *("micro_batch_size", "micro_batches_per_pass", "sequence_parallel", "steps", "epochs"),
    *("save_every", "keep_checkpoints", "save_precision", "dry_run", "eval_every"),
    *("kernels", "quiet", "keep_best", "patience"),
    *("ipus", "ipu_memory", "remote_memory", "half_partials", "remote_code_load"),
)


def earlier_micro_batches(settings: _Settings, earlier: RunState) -> Dict[str, int]:
    """Return the checkpoint's micro-batch sizes, unless the layout has changed.

    Dropout masks and rounding depend on them, so they must not follow today's free memory.
    """
    before, per_pass = earlier.settings, "micro_batches_per_pass"
    is_same_layout = (
        all(settings[name] == before.get(name) for name in ("tp", "dp", "device"))
        and settings["offload"] in ("auto", before["offload"])
        and settings["micro_batch_size"] in (None, before["micro_batch_size"])
    )
    if not is_same_layout:
        return {}
    size = before["micro_batch_size"]
    return {"micro_batch_size": size, per_pass: settings[per_pass] or before[per_pass]}


def starting_state(plan: Plan, settings: _Settings, earlier: Optional[RunState]) -> RunState:
    """Return a new state, or `earlier` brought up to date.

    A new one lacks the fingerprint of the weights, which may yet have to be downloaded.
    """
    stored = {name: value for name, value in settings.items() if name not in LOCAL}
    fingerprints, steps = _fingerprints(plan), plan.schedule.steps
    if earlier is None:
        return RunState(stored, fingerprints, steps)
    stored.update({name: earlier.settings.get(name) for name in MODEL_NAMES})  # As it began.
    fingerprints, counters = {**earlier.fingerprints, **fingerprints}, dict(earlier.counters)
    if earlier.settings["precision"] != plan.job.device.precision:
        del counters["loss_scale"]  # That of float32 would let float16's gradients underflow.
    return replace(
        earlier, settings=stored, fingerprints=fingerprints, steps=steps, counters=counters
    )


def require_same_run(
    plan: Plan, folder: RunFolder, settings: _Settings, defaults: _Settings
) -> None:
    """Raise unless the plan continues the run in the folder's checkpoint.

    `defaults` stand in for the settings that an older checkpoint lacks.
    """
    checkpoint, data = folder.checkpoint, plan.data
    assert checkpoint is not None
    now, before = _fingerprints(plan), checkpoint.state.fingerprints
    differences = [
        *_changed_settings(settings, {**defaults, **checkpoint.state.settings}),
        *_changed_model(plan.job, settings, checkpoint, folder.path),
    ]
    if now["tokenizer"] != before["tokenizer"]:
        differences.append("--tokenizer has another vocabulary")
    if len({each.get("chat_template") for each in (now, before)} - {None}) > 1:
        differences.append("--chat_template, or the model's own, is another")
    hint = ""
    # Several of the above change the examples too, and then the data is not to blame.
    if not differences and now["data"] != before["data"]:
        differences.append(f"--data {data.path} holds other examples, or in another order")
        hint = _encoding_hint(data.whole)
    if differences:
        raise InputError(
            f"Cannot resume {checkpoint.folder}, since this would be a different run: "
            f"{'; '.join(differences)}. Put that back, or start a new run from the checkpoint's "
            f"weights: give it as --model, with a new --output.{hint}"
        )
    if data.validation is not None and before.get("eval_data") not in (None, now["eval_data"]):
        raise InputError(
            f"--eval_data {data.eval_path} holds other examples than {checkpoint.folder} was "
            "validated on, so the losses could not be compared. Put them back, or leave "
            f"--eval_data out and use `podtune evaluate` afterwards."
            f"{_encoding_hint(data.validation)}"
        )
    if plan.schedule.steps < checkpoint.state.step:
        flag = "--steps" if settings["steps"] else "--epochs"
        raise InputError(
            f"{flag} ends the run at step {plan.schedule.steps}, but {checkpoint.folder} is past "
            f"that. Give --steps {checkpoint.state.step} or more."
        )


def require_same_base(job: Job, folder: RunFolder, earlier: RunState) -> None:
    """Raise on every process if any has other frozen weights than the adapter was trained on."""
    if job.config.lora is None or job.source.location.repository is None:  # Or it is built in.
        return
    checkpoint = job.cluster.on_first(lambda: str(folder.checkpoint and folder.checkpoint.folder))
    fingerprint = job.fingerprint

    def compare() -> None:
        if fingerprint != earlier.fingerprints["weights"]:
            raise InputError(
                f"Cannot resume {checkpoint}: it holds only an adapter, and "
                f"{job.source.location.name} now has other weights than those that it was trained "
                "on. Put them back, or name the original with --model or --revision. The "
                "checkpoint's adapter_config.json records which it was."
            )

    job.cluster.on_all(compare)


def _fingerprints(plan: Plan) -> Dict[str, str]:
    source, data = plan.job.source, plan.data
    found = {"tokenizer": digest(source.tokenizer.get_vocab()), "data": data.training.digest}
    if data.validation is not None:
        found["eval_data"] = data.validation.digest
    if data.whole.tally[Event.CHAT]:
        found["chat_template"] = digest(source.tokenizer.chat_template)
    if source.new_rows.ids:
        found[NEW_TOKENS] = digest(source.new_rows.ids)
    if source.base_rounding and plan.job.config.lora:
        found["rounding_rule"] = str(source.base_rounding.rule)
    return {**found, "token_rule": str(source.token_rule)}


def _encoding_hint(corpus: Corpus) -> str:
    guess = corpus.tally.notes.get(Event.GUESSED_ENCODING)
    if guess is None:
        return ""
    return (
        f" The encoding of {guess.first.file} was guessed, and the run may have guessed another. "
        "If the file is unchanged, name that one with --encoding."
    )


def _changed_settings(now: _Settings, before: _Settings) -> Iterator[str]:
    for name, value in now.items():
        must_match = name not in LOCAL + MODEL_NAMES + _MAY_CHANGE
        if must_match and digest(before[name]) != digest(value):  # JSON has no tuples.
            yield f"--{name} was {_as_text(before[name])} and is now {_as_text(value)}"


def _as_text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return ",".join(value) or "not given"
    if isinstance(value, str):
        return value if value.isalnum() else repr(value)
    return "not given" if value is None else str(value).lower()


def _changed_model(job: Job, settings: _Settings, checkpoint: Checkpoint, run: Path) -> List[str]:
    model, saved = settings["model"], checkpoint.state
    # Compared once translated, since the keys of config.json vary with Transformers' version.
    config = job.device.model_config(saved_config(checkpoint), 1, settings["dropout"])
    now = vars(replace(job.config.rounded(None), execution=config.execution, lora=None))
    changed = [name for name, value in vars(config).items() if value != now[name]]
    if changed:
        return [f"--model {model} differs in {', '.join(changed)}"]

    is_same_name = all(saved.settings[name] == settings[name] for name in ("model", "revision"))
    is_own_result = os.path.isdir(model) and run in Path(model).resolve().parents
    # `require_same_base` checks LoRA's frozen weights, and a run from scratch took none.
    if is_same_name or is_own_result or job.config.lora or settings["from_scratch"]:
        return []
    try:
        is_same = job.open_weights().fingerprint() == saved.fingerprints["weights"]
    except InputError:
        return []  # A resume needs no weights but the checkpoint's.
    earlier = saved.settings["model"]
    return [] if is_same else [f"--model {model} has other weights than {earlier} had"]
