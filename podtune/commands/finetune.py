"""`podtune finetune`: from settings to a saved model, with the cheapest checks first."""

import os
import shlex
import shutil
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Optional

from podtune.console import flush_or_discard, printable, stdout
from podtune.data.records import DataOptions, check_data
from podtune.data.splits import VALIDATING
from podtune.data.token_rules import TOKEN_RULE
from podtune.distributed.cluster import join
from podtune.results import Run
from podtune.settings import FinetuneSettings
from podtune.settings.derived import as_comment
from podtune.settings.saving import as_yaml
from podtune.training.checkpoints import RunState
from podtune.training.metrics import review
from podtune.training.run_folder import ADAPTER, MODEL, FolderOptions, RunFolder

if TYPE_CHECKING:
    from podtune.training.setup import Plan

_DEFAULT_EPOCHS = 3
_CHOSEN = (
    *("device", "precision", "offload", "recompute"),
    *("micro_batch_size", "micro_batches_per_pass"),
)
_DEFAULTS = {setting.name: setting.default for setting in fields(FinetuneSettings)}


def run(given: FinetuneSettings) -> Dict[str, Any]:
    """Return the fields of a `Run`."""
    settings, cluster = given, join(given.layout)
    with RunFolder(_pick(FolderOptions, settings)) as folder:
        # Check the folder and the data.
        cluster.on_first(folder.claim)
        found = cluster.on_first(lambda: (saved := folder.find_checkpoint()) and vars(saved))
        earlier = RunState(**found) if found else None
        options = DataOptions.from_flags(vars(settings))
        rule = earlier.token_rule if earlier else TOKEN_RULE
        records = cluster.on_all(lambda: check_data(settings.data, options, rule=rule))
        cluster.on_all(
            lambda: settings.eval_data and check_data(settings.eval_data, options, VALIDATING, rule)
        )

        # Late, so that those mistakes are reported without waiting for PyTorch.
        from podtune.training import loop, plot, resume, setup, summary

        # Plan the run, and compare it with any that it resumes.
        cluster.require_same({"whether they validate": settings.validates})
        settings = replace(settings, model=folder.existing_model(settings.model))
        if any(record.rejected for record in records):
            settings = settings._for_preferences()
        plan = _plan(settings, earlier)
        settings = _resolved(settings, plan)
        values = asdict(settings)
        state = resume.starting_state(plan, values, earlier)
        if earlier:
            cluster.on_first(lambda: resume.require_same_run(plan, folder, values, _DEFAULTS))
            resume.require_same_base(plan.job, folder, earlier)
        if cluster.is_first:
            summary.announce(plan, folder)
        is_complete = cluster.on_first(lambda: loop.is_complete(plan, folder, state))
        if not is_complete:
            cluster.on_first(lambda: setup.require_space(plan, folder, state.step))
        prompt = summary.trial_prompt(records, plan.job.config.max_positions)
        is_chat = all(record.chat for record in records)
        if settings.dry_run:
            return Run(settings, state.steps, prompt, is_chat=is_chat)._as_json()

        # Train, and put the results in place.
        settings_yaml = as_yaml(settings) + as_comment(given, settings)
        if not earlier:
            state.fingerprints["weights"] = plan.job.fingerprint
        try:
            if is_complete:
                cluster.on_first(lambda: folder.begin(settings_yaml))
            else:
                loop.Trainer(plan, folder, state).run(settings_yaml)
            cluster.on_first(folder.finish)
        finally:
            if folder.has_begun:
                plot.save_plot(folder.current)
        scores = cluster.on_first(lambda: review(folder.current))

    model = Path(settings.output, MODEL) if cluster.is_first else None
    adapter = model.with_name(ADAPTER) if model and settings.lora_rank else None
    outcome = (model, state.loss, state.skipped_steps, adapter)
    return Run(settings, state.steps, prompt, *outcome, **scores, is_chat=is_chat)._as_json()


def _plan(settings: FinetuneSettings, earlier: Optional[RunState]) -> "Plan":
    """Open the model, read the data, and fit the job to the machine."""
    from podtune.data.pair_batches import PairBatches
    from podtune.job import Job, lora_flags
    from podtune.programs.training import AdamW
    from podtune.training.resume import earlier_micro_batches
    from podtune.training.setup import Plan, Schedule, batches_of, read_data
    from podtune.training.start import StartOptions, for_training

    opened, start = Job.open(settings), _pick(StartOptions, settings)
    lora, formats = lora_flags(settings), DataOptions.from_flags(vars(settings)).formats
    job = opened.cluster.on_all(lambda: for_training(opened, start, lora, formats, earlier))

    data = read_data(job, settings.data, settings.eval_data, settings.eval_fraction, settings.seed)
    batches = batches_of(data, settings.batch_size, settings.seed, settings.attention_serialisation)
    steps = settings.steps or (settings.epochs or _DEFAULT_EPOCHS) * batches.steps_per_epoch

    wanted = {**asdict(settings), "device": job.device.name}
    kept = earlier_micro_batches(wanted, earlier) if earlier else {}
    if isinstance(batches, PairBatches):
        kept = {**batches.sizes(job.device.name == "cpu" and not settings.micro_batch_size), **kept}
    return Plan(
        job.fit("finetune", sequence_length=batches.row_length, **kept),
        start,
        data,
        batches,
        settings.batch_size,
        Schedule(settings.schedule, settings.peak_learning_rate, settings.warmup_steps, steps),
        AdamW(
            beta1=settings.adam_beta1,
            beta2=settings.adam_beta2,
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        ),
        settings.save_every,
        settings.eval_every,
        settings.dpo_beta,
    )


def _resolved(settings: FinetuneSettings, plan: "Plan") -> FinetuneSettings:
    """Return the settings, with the choices that they left open filled in."""
    lora = plan.job.config.lora
    return replace(
        settings,
        **{name: getattr(plan.workload, name) for name in _CHOSEN},
        sequence_length=plan.data.sequence_length,
        learning_rate=plan.schedule.peak,
        epochs=None if settings.steps else settings.epochs or _DEFAULT_EPOCHS,
        lora_alpha=lora.alpha if lora else None,
        lora_targets=lora.targets if lora else (),
    )


def _pick(record: Any, settings: FinetuneSettings) -> Any:
    """Fill a named tuple from the settings of the same names."""
    return record(*(getattr(settings, name) for name in record._fields))


def show(result: Dict[str, Any], settings: FinetuneSettings) -> None:
    """Print the validation scores, and a command with which to try the model."""
    if settings.dry_run:
        return
    run = Run._from_json(result)
    command = [*_generate_command(), "--model", str(run.model)]
    if run.settings.tp > 1:
        command += ["--tp", str(run.settings.tp)]
    if run.settings.device != "cpu":
        command += ["--device", run.settings.device]
    command += ["--chat", "true"] * run.is_chat + ["--prompt", run.prompt]
    saved = f"the adapter in {run.adapter}, and the merged model" if run.adapter else "the model"
    lines = [*_describe_validation(run), f"Saved {saved} in {run.model}. Try it:"]
    print(printable("\n".join([*lines, shlex.join(command)])), file=stdout().file)
    flush_or_discard(sys.stdout)  # The run has succeeded, whether or not anyone reads this.


def _describe_validation(run: Run) -> Iterator[str]:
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
    """Return the words that start `generate` in the way that this process was started."""

    def shortest(program: str) -> str:
        name = os.path.basename(program)
        return name if shutil.which(name) == program else program

    script = Path(sys.argv[0])
    if script.name == "podtune":
        return [shortest(sys.argv[0]), "generate"]
    if script.name == "run_finetune.py":
        return [shortest(sys.executable), str(script.with_name("run_inference.py"))]
    return [shortest(sys.executable), "-m", "podtune", "generate"]
