"""The training loop: from a plan to a saved model."""

import time
from typing import List

from podtune.console import counted, warn
from podtune.errors import RunError
from podtune.files.export import export_model
from podtune.finetuning.output import RunFolder
from podtune.finetuning.plan import Plan
from podtune.finetuning.progress import StepProgress
from podtune.finetuning.schedule import learning_rate
from podtune.programs.training import AdamW, StepResult, TrainingProgram

_LONGEST_STREAK = 25  # So many skipped steps in a row blame the weights, not one odd batch.


def train(plan: Plan) -> List[StepResult]:
    settings = plan.settings
    weights = plan.source.weights(plan.config)
    optimiser = AdamW(
        beta1=settings.adam_beta1,
        beta2=settings.adam_beta2,
        eps=settings.adam_epsilon,
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
    )
    with TrainingProgram(
        plan.config,
        plan.device,
        optimiser,
        micro_batch_size=plan.micro_batch_size,
        sequence_length=plan.sequence_length,
        seed=settings.seed,
        recompute=settings.recompute,
    ) as program:
        weights.load_into(program)
        with RunFolder(settings) as folder:
            results = _take_steps(plan, program, folder)
            export_model(
                folder.model, plan.source, plan.config, program.tensors(), settings.save_precision
            )
    return results


def _take_steps(plan: Plan, program: TrainingProgram, folder: RunFolder) -> List[StepResult]:
    settings = plan.settings
    results = []
    streak = 0
    with StepProgress(plan.steps) as progress:
        for step in range(1, plan.steps + 1):
            started = time.perf_counter()
            batch = plan.batches.at(step)
            rate = learning_rate(
                settings.schedule,
                step,
                peak=settings.learning_rate,
                warmup_steps=settings.warmup_steps,
                steps=plan.steps,
            )
            result = program.step(batch, step, rate)
            tokens = int((batch.segments > 0).sum())
            speed = tokens / (time.perf_counter() - started)
            folder.record(
                {
                    "step": step,
                    "loss": result.loss,
                    "grad_norm": result.grad_norm,
                    "learning_rate": rate,
                    "tokens": tokens,
                    "tokens_per_second": round(speed, 1),
                    "skipped": result.skipped,
                }
            )
            progress.show(step, result.loss, speed)
            results.append(result)
            streak = streak + 1 if result.skipped else 0
            if streak:
                _report_skipped(plan, step, streak)
    return results


def _report_skipped(plan: Plan, step: int, streak: int) -> None:
    if streak == 1:
        warn(f"Skipped step {step}, whose loss or gradients were not finite.")
    # A short run cannot reach a long streak, but must not pass for a success either.
    if streak == _LONGEST_STREAK or (step == plan.steps and streak >= plan.steps / 2):
        precision = "" if plan.device.precision == "float32" else ", or use --precision float32"
        raise RunError(
            f"Stopped at step {step} without saving a model: the loss or gradients were not "
            f"finite for {counted(streak, 'step')} in a row. Lower --learning_rate or add "
            f"--warmup_steps{precision}. To use the same --output, add --overwrite true."
        )
