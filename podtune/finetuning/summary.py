"""What a run tells its user about the data and the plan."""

import json
from typing import Any, Iterator, Sequence

import numpy as np

from podtune.checkpoints.manifest import Checkpoint
from podtune.console import counted, printable, stderr, warn
from podtune.data.batches import UNSUPERVISED, Example
from podtune.data.records import Record
from podtune.finetuning.output import RunFolder
from podtune.finetuning.plan import Plan

_FEW_UPDATES = 50
_PREVIEWED_EXAMPLES = 3
_SHOWN_CHARACTERS = 300


def announce(plan: Plan, folder: RunFolder) -> None:
    """The plan is a dry run's result, and any other run's preamble."""
    if plan.given.dry_run:
        print(f"{_preview(plan)}\n\n{_describe(plan)}", flush=True)
    else:
        stderr.print(_describe(plan))
    for note in (*plan.choices.notes, *_start(plan, folder)):
        stderr.print(printable(note))
    for concern in (*plan.choices.warnings, *_concerns(plan)):
        warn(concern)


def _start(plan: Plan, folder: RunFolder) -> Iterator[str]:
    if folder.checkpoint is not None:
        yield from _resumption(plan, folder.checkpoint)
    elif plan.given.resume:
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


def _describe(plan: Plan) -> str:
    settings, corpus, batches = plan.settings, plan.corpus, plan.batches
    fill = corpus.tokens / (batches.rows * plan.sequence_length)
    epochs = f"{plan.steps / batches.steps_per_epoch:,.2f}".rstrip("0").rstrip(".")
    records = counted(len(plan.records), "record")
    if corpus.continued_texts:
        records += f" ({corpus.continued_texts:,} longer than a row)"
    copies = f" and dp {settings.dp}" if settings.dp > 1 else ""
    return printable(
        f"Model  {settings.model} ({plan.config.family.name}) on {settings.device} "
        f"in {settings.precision} at tp {settings.tp}{copies}\n"
        f"Data   {records}: {counted(corpus.tokens, 'token')}, "
        f"{corpus.supervised_tokens:,} of them supervised\n"
        f"Rows   {batches.rows:,} of {plan.sequence_length:,} tokens, {fill:.0%} full\n"
        f"Run    {counted(plan.steps, 'update')} of {counted(settings.batch_size, 'row')} "
        f"({epochs} epoch{'' if epochs == '1' else 's'}) at a learning rate of "
        f"{settings.learning_rate:g}"
    )


def _concerns(plan: Plan) -> Iterator[str]:
    """What is allowed, but is probably not what the user wants."""
    corpus = plan.corpus
    limit = plan.config.max_positions
    room = f"to fit rows of {plan.sequence_length:,} tokens. " + (
        f"--sequence_length can be up to {limit}."
        if plan.sequence_length < limit
        else "That is the model's limit."
    )
    if corpus.cut_prompts:
        yield f"The start of {counted(corpus.cut_prompts, 'prompt')} was cut {room}"
    if corpus.cut_answers:
        yield f"The end of {counted(corpus.cut_answers, 'answer')} was cut {room}"
    if corpus.nothing_to_learn:
        yield f"Left out {counted(corpus.nothing_to_learn, 'record')} with no token to learn."
    if corpus.split_tokens:
        yield (
            f"In {counted(corpus.split_tokens, 'record')}, one token spans the prompt's end and "
            "the completion's start, so the prompt alone will look different to the model. "
            "If prompts end with a space, move it to the completions."
        )
    if plan.given.warmup_steps >= plan.steps:
        yield f"The run ends before its warm-up of {counted(plan.given.warmup_steps, 'step')} does."
    if plan.steps < _FEW_UPDATES:
        yield (
            f"Only {counted(plan.steps, 'update')}: fewer than {_FEW_UPDATES} may change the model "
            "very little. Raise --steps or --epochs, or lower --batch_size."
        )


def _preview(plan: Plan) -> str:
    """The first examples, as the model will see them."""
    examples = plan.corpus.examples[:_PREVIEWED_EXAMPLES]
    return printable("\n\n".join(_show(example, plan.source.tokenizer) for example in examples))


def _show(example: Example, tokenizer: Any) -> str:
    def quoted(ids: np.ndarray) -> str:
        text = tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        return json.dumps(text, ensure_ascii=False)

    (places,) = np.nonzero(example.labels != UNSUPERVISED)
    given, learnt = example.tokens[: places[0] + 1], example.labels[places]
    return f"Given  {quoted(given)}\nLearns {quoted(learnt)}"


def trial_prompt(records: Sequence[Record], max_positions: int) -> str:
    """A prompt from the data that is safe to paste into a terminal and leaves room to answer."""
    limit = min(_SHOWN_CHARACTERS, max_positions * 3 // 4)  # In bytes: no token is shorter.
    for record in records:
        prompt = record.prompt or " ".join(record.completion.split()[:3])
        # A shell takes a pasted tab as a request to complete a word.
        if 0 < len(prompt.encode()) <= limit and prompt.replace("\n", "").isprintable():
            return prompt
    return "Hello"
