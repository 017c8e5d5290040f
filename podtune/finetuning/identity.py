"""What makes a run the run that it is: to its later self, and to the job's other processes."""

import hashlib
import json
import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, Dict, Iterator, List, Optional

from podtune.checkpoints.manifest import Checkpoint, State, digest
from podtune.errors import InputError
from podtune.finetuning.plan import Plan
from podtune.fingerprints import of_model, of_weights
from podtune.settings import FinetuneSettings

# Any setting that is not listed here must stay as it was, so a new one is safe by default.
_LOCAL = ("data", "output", "scratch_dir", "instances", "resume", "overwrite")
_NAMES = ("model", "revision", "tokenizer", "base_model")  # Their content counts instead.
_FREE = (
    *("tp", "dp", "device", "precision", "offload", "recompute", "attention_serialisation"),
    *("micro_batch_size", "micro_batches_per_pass", "steps", "epochs"),
    *("save_every", "keep_checkpoints", "save_precision", "dry_run"),
)


def shared_settings(settings: FinetuneSettings) -> Dict[str, Any]:
    """Those that every process of a job must have been given, by flag."""
    values = asdict(settings)
    return {f"--{name}": values[name] for name in values if name not in _LOCAL + _NAMES}


def shared_content(plan: Plan, state: State) -> Dict[str, Any]:
    """What every process must have found behind its own names and `auto` settings."""
    return {
        "--device": plan.device.name,
        "--precision": plan.device.precision,
        **of_model(plan.source),
        "--data": state.fingerprints["data"],
    }


def starting_state(plan: Plan, earlier: Optional[State]) -> State:
    """A new run's lacks the fingerprint of the weights, which may yet have to be downloaded."""
    data = hashlib.sha256()
    for tokens, labels, _ in plan.corpus.examples:
        data.update(len(tokens).to_bytes(4, "little"))
        data.update(tokens.astype("<i4").tobytes() + labels.astype("<i4").tobytes())
    fingerprints = {
        "tokenizer": digest(plan.source.tokenizer.get_vocab()),
        "data": data.hexdigest(),
    }
    settings = {name: value for name, value in asdict(plan.settings).items() if name not in _LOCAL}
    if earlier is None:
        return State(settings, fingerprints, plan.steps)
    settings.update({name: earlier.settings.get(name) for name in _NAMES})  # Where the run began.
    fingerprints["weights"] = earlier.fingerprints["weights"]
    counters = dict(earlier.counters)
    if earlier.settings["precision"] != plan.device.precision:
        del counters["loss_scale"]  # That of float32 would let float16's gradients underflow.
    return replace(
        earlier, settings=settings, fingerprints=fingerprints, steps=plan.steps, counters=counters
    )


def sample_weights(plan: Plan) -> str:
    return of_weights(plan.source.weights(plan.config), plan.config)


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
    if plan.steps < checkpoint.state.step:
        flag = "--steps" if plan.given.steps else "--epochs"
        raise InputError(
            f"{flag} ends the run at step {plan.steps}, but {checkpoint.folder} is past that. "
            f"Give --steps {checkpoint.state.step} or more."
        )


def _changed_settings(now: State, before: State) -> Iterator[str]:
    for setting in fields(FinetuneSettings):
        name = setting.name
        if name not in _LOCAL + _NAMES + _FREE:
            old, new = before.settings.get(name, setting.default), now.settings[name]
            if digest(old) != digest(new):  # JSON has no tuples.
                yield f"--{name} was {_spelt(old)} and is now {_spelt(new)}"


def _spelt(value: Any) -> str:
    return "not given" if value is None else str(value).lower()


def _changed_model(plan: Plan, checkpoint: Checkpoint) -> List[str]:
    """Configs are compared as translated, since their spelling varies with Transformers."""
    settings, saved = plan.given, checkpoint.state
    hf_config = json.loads((checkpoint.folder / "config.json").read_bytes())
    config = plan.device.model_config(hf_config, 1, settings.dropout)
    before = vars(replace(plan.config, execution=config.execution))
    changed = [name for name, value in vars(config).items() if value != before[name]]
    if changed:
        return [f"--model {settings.model} differs in {', '.join(changed)}"]

    is_same_name = all(saved.settings[n] == getattr(settings, n) for n in ("model", "revision"))
    is_own_result = os.path.isdir(settings.model) and (
        Path(settings.output).resolve() in Path(settings.model).resolve().parents
    )
    if is_same_name or is_own_result:
        return []
    try:
        is_same = sample_weights(plan) == saved.fingerprints["weights"]
    except InputError:
        return []  # A resume needs no weights but the checkpoint's.
    earlier = saved.settings["model"]
    return [] if is_same else [f"--model {settings.model} has other weights than {earlier} had"]
