"""Fine-tuning from start to finish, with the cheapest checks first."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Optional

from podtune import launch
from podtune.checkpoints.manifest import State
from podtune.cluster import Cluster, join, naming_lost_processes
from podtune.console import counted, warn
from podtune.data.records import read_records
from podtune.finetuning.output import RunFolder
from podtune.finetuning.saved_model import MODEL
from podtune.settings import FinetuneSettings, resolve


@dataclass(frozen=True)
class Run:
    """What `finetune` did, together with any earlier part of the run that it resumed."""

    settings: FinetuneSettings  # With the device, the precision and the sizes filled in.
    steps: int
    prompt: str  # One from the data, with which to try the model.
    model: Optional[Path] = None  # None in a dry run, and in all but a job's first process.
    loss: Optional[float] = None  # Of the last step that was not skipped.
    skipped_steps: int = 0


def finetune(config: Optional[str] = None, **keywords: Any) -> Run:
    """Fine-tune a model, as `podtune finetune` does. The keywords are that command's flags.

    Raises `InputError` for unusable settings, data or models, and `RunError` if training fails.
    SIGINT or SIGTERM saves a checkpoint, and then raises a kind of `KeyboardInterrupt`.
    """
    settings = resolve(FinetuneSettings, config, **keywords)
    if launch.needs_launch(settings):
        run = launch.run("finetune", settings)
        model = run["model"] and Path(run["model"])
        return Run(**{**run, "settings": FinetuneSettings(**run["settings"]), "model": model})
    cluster = join(settings)
    with naming_lost_processes(), RunFolder(settings) as folder:
        return _finetune(settings, cluster, folder)


def _finetune(settings: FinetuneSettings, cluster: Cluster, folder: RunFolder) -> Run:
    cluster.on_first(folder.claim)
    records = cluster.on_all(lambda: read_records(settings.data))

    # These import PyTorch and Transformers, which takes seconds that a typing slip need not cost.
    from podtune.finetuning import identity, summary
    from podtune.finetuning.plan import make_plan
    from podtune.finetuning.space import require_space
    from podtune.finetuning.training import Trainer

    cluster.require_same(identity.shared_settings(settings))
    found = cluster.on_first(lambda: (state := folder.find_start()) and vars(state))
    earlier = State(**found) if found else None
    settings = replace(settings, model=folder.surviving(settings.model))
    plan = make_plan(settings, records, cluster, earlier.settings if earlier else {})
    state = identity.starting_state(plan, earlier)
    cluster.require_same(identity.shared_content(plan, state))
    if earlier:
        cluster.on_first(lambda: identity.require_same_run(plan, state, folder.checkpoint))
    if cluster.is_first:
        summary.announce(plan, folder)
    is_done = state.step == state.steps and cluster.on_first(lambda: folder.has_model)
    if not is_done:
        local_share = cluster.local_count / cluster.count
        cluster.on_first(lambda: require_space(plan, folder, state.step, local_share))
    prompt = summary.trial_prompt(records, plan.config.max_positions)
    if settings.dry_run:
        return Run(plan.settings, plan.steps, prompt)

    if not earlier:
        state.fingerprints["weights"] = cluster.on_all(lambda: identity.sample_weights(plan))
        cluster.require_same({"the model's weights": state.fingerprints["weights"]})
    if is_done:
        cluster.on_first(lambda: folder.begin(plan.settings))
    else:
        Trainer(plan, cluster, folder, state).run()
    cluster.on_first(folder.finish)
    if state.skipped_steps:
        warn(f"Skipped {counted(state.skipped_steps, 'step')} in all. metrics.jsonl says which.")
    model = Path(settings.output, MODEL) if cluster.is_first else None
    return Run(plan.settings, plan.steps, prompt, model, state.loss, state.skipped_steps)
