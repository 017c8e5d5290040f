"""Describe a run's data and plan before it starts, and warn of likely mistakes."""

import os
from dataclasses import replace
from typing import Iterator, Sequence, Set

from podtune.console import counted, printable, stderr, stdout, warn
from podtune.data import report
from podtune.data.corpus import Corpus
from podtune.data.pair_batches import PairBatches
from podtune.data.records import Record
from podtune.training.checkpoints import Checkpoint
from podtune.training.run_folder import RunFolder
from podtune.training.setup import Plan
from podtune.training.start import describe_start
from podtune.training.stopping import PATIENCE, earlier_stop

_FEW_UPDATES = 50
_LONGEST_TRIAL_PROMPT = 300


def announce(plan: Plan, folder: RunFolder) -> None:
    """Print the plan: in full to standard output for a dry run, or briefly to standard error."""
    long = folder.options.dry_run
    console = stdout() if long else stderr
    console.print(report.show_examples(plan.data.training, plan.job.source.tokenizer, long))
    console.print(printable("\n" * long + "\n".join(_describe(plan, long))))
    plan.job.announce(*_start_notes(plan, folder))
    for concern in _concerns(plan):
        warn(concern)


def _describe(plan: Plan, long: bool) -> Iterator[str]:
    data, batches, steps = plan.data, plan.batches, plan.schedule.steps
    yield plan.job.describe()
    yield report.describe(data.training, long)
    if data.validation is not None:
        yield report.describe(data.validation, long=False, title="Eval")
    if isinstance(batches, PairBatches):
        yield f"DPO    beta {plan.dpo_beta:g}, with the model at the start as the reference"
    else:
        fill = data.training.lengths.sum() / (batches.rows * data.sequence_length)
        yield f"Rows   {batches.rows:,} of {data.sequence_length:,} tokens, {fill:.0%} full"
    unit = "pair" if data.training.is_paired else "row"
    epochs = f"{steps / batches.steps_per_epoch:,.2f}".rstrip("0").rstrip(".")
    yield (
        f"Run    {counted(steps, 'update')} of {counted(plan.batch_size, unit)} "
        f"({epochs} epoch{'' if epochs == '1' else 's'}) at a learning rate of "
        f"{plan.schedule.peak:g}"
    )
    if not long:
        return
    if data.validation is not None:
        every = plan.validation_interval
        interval = f"{every:,} steps" if every > 1 else "step"
        between = f", every {interval}," * (every < steps)
        yield f"       validated before{between} and after"
    choices = plan.job.choices
    savers = [f"offload {choices.offload}", *["recomputed"] * choices.recompute]
    savers += ["sequence-parallel"] * plan.workload.sequence_parallel
    yield f"Memory {counted(choices.micro_batch_size, 'row')} at once, {', '.join(savers)}"
    yield from (f"       {need}" for need in choices.memory)


def _start_notes(plan: Plan, folder: RunFolder) -> Iterator[str]:
    if folder.checkpoint is not None:
        yield from _resume_notes(plan, folder.checkpoint)
    else:
        yield from describe_start(plan.job, plan.start)
        if folder.options.resume:
            yield "There is no checkpoint to resume, so the run starts at its first step."
    if folder.is_replacing:
        yield "The earlier run stays until this one is complete."


def _resume_notes(plan: Plan, checkpoint: Checkpoint) -> Iterator[str]:
    earlier, schedule = checkpoint.state, plan.schedule
    stop = earlier_stop(plan, checkpoint)
    if stop or earlier.step == schedule.steps:
        flags = "--patience" if stop == PATIENCE else "--steps or --epochs"
        yield f"{checkpoint.folder} ends the run already. To go on, raise {flags}."
        return
    yield f"Resuming from {checkpoint.folder}."
    if earlier.settings["precision"] != plan.job.device.precision:
        yield f"The run was in {earlier.settings['precision']} until now."
    if earlier.steps != schedule.steps and schedule.kind != "constant":
        last, old_schedule = earlier.step, replace(schedule, steps=earlier.steps)
        yield (
            f"The {schedule.kind} schedule now ends at step {schedule.steps}, not "
            f"{earlier.steps}, so the rate goes from {old_schedule.rate(last):.3g} "
            f"at step {last} to {schedule.rate(last + 1):.3g} at step {last + 1}."
        )


def _concerns(plan: Plan) -> Iterator[str]:
    """Yield what is allowed, but is probably not what the user wants."""
    data, limit = plan.data, plan.job.config.max_positions
    steps, warmup_steps = plan.schedule.steps, plan.schedule.warmup_steps
    yield from report.concerns(data.whole, limit)
    if data.eval_path and data.validation is not None:
        yield from (f"In --eval_data: {each}" for each in report.concerns(data.validation, limit))
        if data.validation.digest == data.whole.digest:
            yield "--eval_data holds the examples of --data, so its loss cannot show overfitting."
        elif shared := _real_paths(data.validation) & _real_paths(data.whole):
            yield f"--data takes in {min(shared)} too, so the model is validated on what it learns."
    if plan.workload.sequence_parallel and plan.workload.tp == 1:
        yield "--sequence_parallel saves nothing at --tp 1."
    if plan.patience and plan.patience * plan.validation_interval >= steps:
        yield (
            f"--patience {plan.patience} cannot end the run early, since that validates too "
            "seldom. Lower it, or --eval_every."
        )
    if warmup_steps >= steps:
        yield f"The run ends before its warm-up of {counted(warmup_steps, 'step')} does."
    if steps < _FEW_UPDATES:
        yield (
            f"Only {counted(steps, 'update')}: fewer than {_FEW_UPDATES} may change the model "
            "very little. Raise --steps or --epochs, or lower --batch_size."
        )


def _real_paths(corpus: Corpus) -> Set[str]:
    return set(map(os.path.realpath, corpus.files))


def trial_prompt(records: Sequence[Record], max_positions: int) -> str:
    """Pick a prompt that is safe to paste into a terminal, and leaves room for an answer."""
    limit = min(_LONGEST_TRIAL_PROMPT, max_positions * 3 // 4)  # In bytes: no token is shorter.
    for record in records:
        prompt = record.prompt or " ".join(record.completion.split()[:3])
        if record.chat:
            prompt = next(m["content"] for m in record.chat.messages if m["role"] == "user")
        # A shell takes a pasted tab as a request to complete a word.
        if 0 < len(prompt.encode()) <= limit and prompt.replace("\n", "").isprintable():
            return prompt
    return "Hello"
