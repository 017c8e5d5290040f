"""Fine-tuning from start to finish, with the cheapest checks first."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

from podtune.console import counted, stderr, warn
from podtune.data.records import read_records
from podtune.finetuning.output import check_output
from podtune.settings import FinetuneSettings, resolve


@dataclass(frozen=True)
class Run:
    """What `finetune` did."""

    settings: FinetuneSettings  # With the device, the precision and the sizes filled in.
    steps: int
    prompt: str  # One from the data, with which to try the model.
    model: Optional[Path] = None  # The saved model's folder. A dry run has none, and no loss.
    loss: Optional[float] = None  # Of the last step that was not skipped.
    skipped_steps: int = 0


def finetune(config: Optional[str] = None, **keywords: Any) -> Run:
    """Fine-tune a model, as `podtune finetune` does. The keywords are that command's flags.

    Raises `InputError` for unusable settings, data or models, and `RunError` if training fails.
    """
    settings = resolve(FinetuneSettings, config, **keywords)
    replacing = check_output(settings.output, settings.overwrite)
    records = read_records(settings.data)

    # These import PyTorch and Transformers, which takes seconds that a typing slip need not cost.
    from podtune.finetuning import summary
    from podtune.finetuning.plan import make_plan
    from podtune.finetuning.training import train

    plan = make_plan(settings, records)
    prompt = summary.trial_prompt(records, plan.config.max_positions)
    if settings.dry_run:
        print(f"{summary.preview(plan)}\n\n{summary.describe(plan)}", flush=True)
    else:
        stderr.print(summary.describe(plan))
    for concern in summary.concerns(plan):
        warn(concern)
    if settings.dry_run:
        return Run(plan.settings, plan.steps, prompt)

    if replacing:
        stderr.print("The earlier run stays until this one is complete.")
    losses = [result.loss for result in train(plan) if not result.skipped]
    skipped = plan.steps - len(losses)
    if skipped:
        warn(f"Skipped {counted(skipped, 'step')} in all. metrics.jsonl says which.")
    model = Path(settings.output, "model")
    return Run(plan.settings, plan.steps, prompt, model, losses[-1], skipped)
