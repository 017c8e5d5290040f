"""What a run tells its user about the data and the plan."""

import os
from typing import Iterator, Sequence, Set

from rich.console import Console

from podtune.console import counted, printable, stderr, warn
from podtune.data import report
from podtune.data.corpus import Corpus
from podtune.data.records import Record
from podtune.training.manifest import Checkpoint
from podtune.training.output import RunFolder
from podtune.training.plan import Plan

_FEW_UPDATES = 50
_LONGEST_TRIAL_PROMPT = 300


def announce(plan: Plan, folder: RunFolder) -> None:
    """The plan is a dry run's result, and in a shorter form any other run's preamble."""
    long = plan.given.dry_run
    stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    console = stdout if long else stderr
    console.print(report.show_examples(plan.training, plan.start.source.tokenizer, long))
    console.print(printable("\n" * long + "\n".join(_describe(plan, long))))
    for note in (*plan.choices.notes, *_start(plan, folder)):
        stderr.print(printable(note))
    for concern in (*plan.choices.warnings, *_concerns(plan)):
        warn(concern)


def _start(plan: Plan, folder: RunFolder) -> Iterator[str]:
    if folder.checkpoint is not None:
        yield from _resumption(plan, folder.checkpoint)
    else:
        yield from plan.start.notes
        if plan.given.resume:
            yield "There is no checkpoint to resume, so the run starts at its first step."
    if folder.is_replacing:
        yield "The earlier run stays until this one is complete."


def _resumption(plan: Plan, checkpoint: Checkpoint) -> Iterator[str]:
    earlier = checkpoint.state
    if earlier.step == plan.steps:
        yield f"{checkpoint.folder} ends the run already. To go on, raise --steps or --epochs."
        return
    yield f"Resuming from {checkpoint.folder}."
    if earlier.settings["precision"] != plan.device.precision:
        yield f"The run was in {earlier.settings['precision']} until now."
    if earlier.steps != plan.steps and plan.given.schedule != "constant":
        last, rate = earlier.step, plan.learning_rate(earlier.step + 1)
        yield (
            f"The {plan.given.schedule} schedule now ends at step {plan.steps}, not "
            f"{earlier.steps}, so the rate goes from {plan.learning_rate(last, earlier.steps):.3g} "
            f"at step {last} to {rate:.3g} at step {last + 1}."
        )


def _describe(plan: Plan, long: bool) -> Iterator[str]:
    settings, batches = plan.settings, plan.batches
    yield plan.job.describe()
    yield report.describe(plan.training, long)
    if plan.validation is not None:
        yield report.describe(plan.validation, long=False, title="Eval")
    fill = plan.training.lengths.sum() / (batches.rows * plan.sequence_length)
    yield f"Rows   {batches.rows:,} of {plan.sequence_length:,} tokens, {fill:.0%} full"
    epochs = f"{plan.steps / batches.steps_per_epoch:,.2f}".rstrip("0").rstrip(".")
    yield (
        f"Run    {counted(plan.steps, 'update')} of {counted(settings.batch_size, 'row')} "
        f"({epochs} epoch{'' if epochs == '1' else 's'}) at a learning rate of "
        f"{settings.learning_rate:g}"
    )
    if long:
        yield from _describe_further(plan)


def _describe_further(plan: Plan) -> Iterator[str]:
    settings, choices = plan.given, plan.choices
    if settings.validates:
        interval = f"{plan.eval_every:,} steps" if plan.eval_every > 1 else "step"
        between = f", every {interval}," * (plan.eval_every < plan.steps)
        yield f"       validated before{between} and after"
    savers = [f"offload {choices.offload}", *["recomputed"] * choices.recompute]
    savers += ["sequence-parallel"] * settings.sequence_parallel
    yield f"Memory {counted(choices.micro_batch_size, 'row')} at once, {', '.join(savers)}"
    yield from (f"       {need}" for need in choices.memory)


def _concerns(plan: Plan) -> Iterator[str]:
    """What is allowed, but is probably not what the user wants."""
    limit = plan.config.max_positions
    yield from report.concerns(plan.data, limit)
    if plan.given.eval_data and plan.validation is not None:
        yield from (f"In --eval_data: {each}" for each in report.concerns(plan.validation, limit))
        if plan.validation.digest == plan.data.digest:
            yield "--eval_data holds the examples of --data, so its loss cannot show overfitting."
        elif shared := _real_paths(plan.validation) & _real_paths(plan.data):
            yield f"--data takes in {min(shared)} too, so the model is validated on what it learns."
    if plan.given.sequence_parallel and plan.given.tp == 1:
        yield "--sequence_parallel saves nothing at --tp 1."
    if plan.given.warmup_steps >= plan.steps:
        yield f"The run ends before its warm-up of {counted(plan.given.warmup_steps, 'step')} does."
    if plan.steps < _FEW_UPDATES:
        yield (
            f"Only {counted(plan.steps, 'update')}: fewer than {_FEW_UPDATES} may change the model "
            "very little. Raise --steps or --epochs, or lower --batch_size."
        )


def _real_paths(corpus: Corpus) -> Set[str]:
    return set(map(os.path.realpath, corpus.files))


def trial_prompt(records: Sequence[Record], max_positions: int) -> str:
    """A prompt from the data that is safe to paste into a terminal and leaves room to answer."""
    limit = min(_LONGEST_TRIAL_PROMPT, max_positions * 3 // 4)  # In bytes: no token is shorter.
    for record in records:
        prompt = record.prompt or " ".join(record.completion.split()[:3])
        # A shell takes a pasted tab as a request to complete a word.
        if 0 < len(prompt.encode()) <= limit and prompt.replace("\n", "").isprintable():
            return prompt
    return "Hello"
