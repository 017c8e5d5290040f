"""`podtune finetune`: from settings to a saved model, with the cheapest checks first."""

import math
import os
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Iterator, List

from podtune.console import printable
from podtune.data.records import DataOptions, check_data
from podtune.distributed.cluster import Cluster, join
from podtune.results import Run
from podtune.settings import FinetuneSettings
from podtune.training.events import require_tensorboard
from podtune.training.manifest import State
from podtune.training.output import RunFolder
from podtune.training.review import review
from podtune.training.saved_model import ADAPTER, MODEL

if TYPE_CHECKING:
    from podtune.training.plan import Plan


def run(settings: FinetuneSettings) -> Dict[str, Any]:
    """Return the fields of a `Run`."""
    cluster = join(settings.layout)
    with RunFolder(settings) as folder:
        return _finetune_in(folder, settings, cluster)._as_json()


def show(result: Dict[str, Any], settings: FinetuneSettings) -> None:
    if not settings.dry_run:
        print(closing_summary(Run._from_json(result)))


def _require_space(plan: "Plan", folder: RunFolder, done: int) -> None:
    from podtune.planning.needs import require_disk_space

    settings = plan.settings
    saves = plan.steps - done  # By the clock, any step may be saved.
    if settings.save_every and saves:
        saves = math.ceil(plan.steps / settings.save_every) - done // settings.save_every
    count = min(saves, max(1, settings.keep_checkpoints + 1 - len(folder.store.folders())))
    sizes = {
        name: getattr(settings, name) for name in (*plan.choices._fields[:4], "sequence_length")
    }
    workload, room = (
        plan.job.workload("finetune", **sizes),
        plan.job.machine(folder.store.path).free,
    )
    require_disk_space(workload, room, settings.output, count)


def _finetune_in(folder: RunFolder, settings: FinetuneSettings, cluster: Cluster) -> Run:
    cluster.on_first(lambda: require_tensorboard() if settings.tensorboard else None)
    cluster.on_first(folder.claim)
    options = DataOptions.from_flags(vars(settings))
    records = cluster.on_all(lambda: check_data(settings.data, options))
    cluster.on_all(lambda: settings.eval_data and check_data(settings.eval_data, options))

    # These import PyTorch and Transformers, which takes seconds that a typing slip need not cost.
    from podtune.job import Job
    from podtune.training import identity, summary, validation
    from podtune.training.plan import make_plan

    cluster.require_same({"whether they validate": settings.validates})
    found = cluster.on_first(lambda: (state := folder.find_start()) and vars(state))
    earlier = State(**found) if found else None
    settings = replace(settings, model=folder.surviving(settings.model))
    plan = make_plan(settings, Job.open(settings), earlier.settings if earlier else {})
    state = identity.starting_state(plan, earlier)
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
        cluster.on_first(lambda: _require_space(plan, folder, state.step))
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
    from podtune.training.plot import save_plot
    from podtune.training.training import Trainer

    try:
        if is_done:
            cluster.on_first(lambda: folder.begin(plan.settings))
        else:
            Trainer(plan, cluster, folder, state).run()
        cluster.on_first(folder.finish)
    finally:
        if folder.has_begun:
            save_plot(folder.current)


def closing_summary(run: Run) -> str:
    command = [*_generate_command(), "--model", str(run.model)]
    if run.settings.tp > 1:
        command += ["--tp", str(run.settings.tp)]
    if run.settings.device != "cpu":
        command += ["--device", run.settings.device]
    command += ["--prompt", run.prompt]
    saved = f"the adapter in {run.adapter}, and the merged model" if run.adapter else "the model"
    lines = [*_validation(run), f"Saved {saved} in {run.model}. Try it:", shlex.join(command)]
    return printable("\n".join(lines))


def _validation(run: Run) -> Iterator[str]:
    if run.eval_loss is None:
        return
    if run.initial_eval_loss is None:
        yield f"Validation loss: {run.eval_loss:.4f}."
        return
    yield f"Validation loss: {run.initial_eval_loss:.4f} before, {run.eval_loss:.4f} after."
    before, after = run.initial_eval_exact_match, run.eval_exact_match
    if before or after:  # Free text hardly ever matches, and then this is noise.
        yield f"Exact match: {before:.1%} before, {after:.1%} after."


def _generate_command() -> List[str]:
    """How to start `generate` in the way that this process was started."""

    def shortest(program: str) -> str:
        name = os.path.basename(program)
        return name if shutil.which(name) == program else program

    script = Path(sys.argv[0])
    if script.name == "podtune":
        return [shortest(sys.argv[0]), "generate"]
    if script.name == "run_finetune.py":
        return [shortest(sys.executable), str(script.with_name("run_inference.py"))]
    return [shortest(sys.executable), "-m", "podtune", "generate"]
