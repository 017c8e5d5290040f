"""Fine-tuning from start to finish, with the cheapest checks first."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Optional

from podtune import launch
from podtune.checkpoints.manifest import State
from podtune.cluster import Cluster, join, naming_lost_processes
from podtune.data.records import DataOptions, check_data
from podtune.finetuning.closing import closing_summary
from podtune.finetuning.events import require_tensorboard
from podtune.finetuning.output import RunFolder
from podtune.finetuning.result import Run, run_from_json
from podtune.finetuning.review import review
from podtune.finetuning.saved_model import ADAPTER, MODEL
from podtune.settings import FinetuneSettings, PathLike, resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from podtune.finetuning.plan import Plan
    from podtune.keywords import FinetuneKeywords


def finetune(config: Optional[PathLike] = None, **keywords: "Unpack[FinetuneKeywords]") -> Run:
    """Fine-tune a model, as `podtune finetune` does. The keywords are that command's flags.

    `config` is a preset or a YAML file, which the keywords override. Raises `InputError` for
    unusable settings, data or models, and `RunError` if training fails. SIGINT or SIGTERM saves a
    checkpoint, and then raises a kind of `KeyboardInterrupt`.
    """
    return _finetune(resolve(FinetuneSettings, config, **keywords))


def run(settings: FinetuneSettings) -> None:
    result = _finetune(settings)
    if result.model is not None:
        print(closing_summary(result))


def _finetune(settings: FinetuneSettings) -> Run:
    if launch.needs_launch(settings):
        return run_from_json(launch.run("finetune", settings))
    cluster = join(settings)
    with naming_lost_processes(), RunFolder(settings) as folder:
        return _finetune_in(folder, settings, cluster)


def _finetune_in(folder: RunFolder, settings: FinetuneSettings, cluster: Cluster) -> Run:
    cluster.on_first(lambda: require_tensorboard() if settings.tensorboard else None)
    cluster.on_first(folder.claim)
    options = DataOptions.from_flags(vars(settings))
    records = cluster.on_all(lambda: check_data(settings.data, options))
    cluster.on_all(lambda: settings.eval_data and check_data(settings.eval_data, options))

    # These import PyTorch and Transformers, which takes seconds that a typing slip need not cost.
    from podtune.finetuning import identity, summary, validation
    from podtune.finetuning.plan import make_plan
    from podtune.finetuning.space import require_space

    cluster.require_same(identity.shared_settings(settings))
    found = cluster.on_first(lambda: (state := folder.find_start()) and vars(state))
    earlier = State(**found) if found else None
    settings = replace(settings, model=folder.surviving(settings.model))
    plan = make_plan(settings, cluster, earlier.settings if earlier else {})
    state = identity.starting_state(plan, earlier)
    cluster.require_same(identity.shared_content(plan, state))
    if earlier:
        cluster.on_first(lambda: identity.require_same_run(plan, state, folder.checkpoint))
        saved = Path(cluster.on_first(lambda: str(folder.checkpoint and folder.checkpoint.folder)))
        cluster.on_all(lambda: plan.start.require_same_base(state.fingerprints["weights"], saved))
    if cluster.is_first:
        summary.announce(plan, folder)
    is_done = state.step == state.steps and cluster.on_first(
        lambda: folder.has_results and not validation.is_owed(plan, folder)
    )
    if not is_done:
        local_share = cluster.local_count / cluster.count
        cluster.on_first(lambda: require_space(plan, folder, state.step, local_share))
    prompt = summary.trial_prompt(records, plan.config.max_positions)
    if settings.dry_run:
        return Run(plan.settings, plan.steps, prompt)

    if not earlier:
        state.fingerprints["weights"] = cluster.on_all(plan.start.fingerprint)
        cluster.require_same({"the model's weights": state.fingerprints["weights"]})
    _complete(plan, cluster, folder, state, is_done)
    model = Path(settings.output, MODEL) if cluster.is_first else None
    return Run(
        plan.settings,
        plan.steps,
        prompt,
        model,
        state.loss,
        state.skipped_steps,
        adapter=model.with_name(ADAPTER) if model and settings.lora_rank else None,
        **cluster.on_first(lambda: review(folder.current)),
    )


def _complete(
    plan: "Plan", cluster: Cluster, folder: RunFolder, state: State, is_done: bool
) -> None:
    from podtune.finetuning.plot import save_plot
    from podtune.finetuning.training import Trainer

    try:
        if is_done:
            cluster.on_first(lambda: folder.begin(plan.settings))
        else:
            Trainer(plan, cluster, folder, state).run()
        cluster.on_first(folder.finish)
    finally:
        if folder.has_begun:
            save_plot(folder.current)
