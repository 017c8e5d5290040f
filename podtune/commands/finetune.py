"""`podtune finetune`: from settings to a saved model, with the cheapest checks first."""

import os
import shlex
import shutil
import sys
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Dict, Iterator, List, Optional

from podtune.console import counted, flush_or_discard, printable, stdout
from podtune.data.lasting import copies_of, lasting_sources
from podtune.data.records import DataOptions, check_data
from podtune.data.splits import VALIDATING
from podtune.data.token_rules import TOKEN_RULE
from podtune.distributed.cluster import join
from podtune.results import Callback, Run
from podtune.settings import FinetuneSettings
from podtune.settings.derived import as_comment
from podtune.settings.saving import as_yaml
from podtune.training.best import BEST
from podtune.training.checkpoints import RunState
from podtune.training.metrics import EVAL, INITIAL, review
from podtune.training.run_folder import ADAPTER, MODEL, FolderOptions, RunFolder
from podtune.training.wording import figure, is_telling, label, scores_of

if TYPE_CHECKING:
    from podtune.training.setup import Plan

_DEFAULT_EPOCHS = 3
_CHOSEN = (
    *("device", "precision", "offload", "recompute"),
    *("micro_batch_size", "micro_batches_per_pass"),
)
_SCORES = ("initial_eval_loss", "initial_eval_exact_match", "eval_loss", "eval_exact_match")
_DEFAULTS = {setting.name: setting.default for setting in fields(FinetuneSettings)}


def run(given: FinetuneSettings, callback: Optional[Callback] = None) -> Dict[str, Any]:
    """Return the fields of a `Run`."""
    settings, cluster = given, join(given.layout)
    with RunFolder(_pick(FolderOptions, settings), copies_of(vars(settings))) as folder:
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
        from podtune.training import card, frozen_rows, loop, plot, resume, setup, summary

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
        left = loop.Remaining(*cluster.on_first(lambda: loop.remaining(plan, folder, state)))
        if not left.is_nothing:
            cluster.on_first(lambda: setup.require_space(plan, folder, state.step))
        prompt = summary.trial_prompt(records, plan.job.config.max_positions)
        is_chat = all(record.chat for record in records)
        if settings.dry_run:
            return Run(settings, state.steps, prompt, is_chat=is_chat)._as_json()

        # Train, and put the results in place.
        settings = replace(settings, **lasting_sources(vars(settings)))
        settings_yaml = as_yaml(settings) + as_comment(given, settings)
        if not earlier:
            state.fingerprints["weights"] = plan.job.fingerprint
            cluster.on_first(lambda: frozen_rows.warn_of_frozen_rows(plan.job, plan.data.training))
        try:
            if left.is_nothing:
                cluster.on_first(lambda: folder.begin(settings_yaml))
                stop = left.stopped_by
            else:
                write_card = card.Card(plan, values, is_chat).text
                stop = loop.Trainer(plan, folder, state, callback).run(
                    left, settings_yaml, write_card
                )
            cluster.on_first(folder.finish)
        finally:
            if folder.has_begun:
                plot.save_plot(folder.current)
        outcome = cluster.on_first(lambda: _scores(folder))

    if cluster.is_first:
        results = {MODEL: True, ADAPTER: settings.lora_rank, BEST: folder.has_best}
        outcome.update({name: Path(settings.output, name) for name in results if results[name]})
    return Run(
        settings,
        state.step,
        prompt,
        loss=state.loss,
        skipped_steps=state.skipped_steps,
        is_chat=is_chat,
        stopped_by=stop,
        **outcome,
    )._as_json()


def _scores(folder: RunFolder) -> Dict[str, Any]:
    """Return the fields of a `Run` that follow from the metrics."""
    last, best = review(folder.current), folder.validations.best or {}
    scores = {name: last.get(name) for name in _SCORES}
    scores.update(best_step=best.get("step"), best_eval_loss=best.get("eval_loss"))
    return {**scores, "metrics": last}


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
        settings.patience,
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
    is_past_best = run.best is not None and run.best_step != run.steps
    command = [*_generate_command(), "--model", str(run.best if is_past_best else run.model)]
    if run.settings.tp > 1:
        command += ["--tp", str(run.settings.tp)]
    if run.settings.device != "cpu":
        command += ["--device", run.settings.device]
    command += ["--chat", "true"] * run.is_chat + ["--prompt", run.prompt]
    saved = f"the adapter in {run.adapter}, and the merged model" if run.adapter else "the model"
    lines = [*_describe_stop(run), *_describe_validation(run), *_describe_best(run)]
    lines += [f"Saved {saved} in {run.model}. Try {'the best step' if is_past_best else 'it'}:"]
    print(printable("\n".join([*lines, shlex.join(command)])), file=stdout().file)
    flush_or_discard(sys.stdout)  # The run has succeeded, whether or not anyone reads this.


def _describe_stop(run: Run) -> Iterator[str]:
    if run.stopped_by == "patience":
        validations = counted(run.settings.patience or 0, "validation")
        yield f"Stopped after step {run.steps:,}: {validations} in a row had no lower loss."
    elif run.stopped_by:
        yield f"A callback stopped the run after step {run.steps:,}."


def _describe_validation(run: Run) -> Iterator[str]:
    before = scores_of(run.metrics, INITIAL + EVAL)
    for name, after in scores_of(run.metrics).items():
        title = "Validation loss" if name == "loss" else label(name).capitalize()
        if not is_telling(name, [before.get(name), after]):
            continue
        if name in before:
            yield f"{title}: {figure(name, before[name])} before, {figure(name, after)} after."
        else:
            yield f"{title}: {figure(name, after)}."


def _describe_best(run: Run) -> Iterator[str]:
    if run.best_step is None or run.best_eval_loss is None:
        return
    step = f"{run.best_step:,}{', the last' if run.best_step == run.steps else ''}"
    loss = f"a validation loss of {run.best_eval_loss:.4f}"
    if run.initial_eval_loss is not None and run.initial_eval_loss <= run.best_eval_loss:
        loss += ", no lower than before training"
    kept = f"It is in {run.best}." if run.best else "It was not kept."
    if run.best or run.best_step != run.steps:
        yield f"Best step: {step}, with {loss}. {kept}"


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
