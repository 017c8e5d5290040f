"""Validation during a run: before its first step, at intervals, and after its last."""

from typing import Callable, Dict

from podtune.console import stderr
from podtune.evaluation import Evaluator
from podtune.programs.training import TrainingProgram
from podtune.progress import Progress
from podtune.results import Evaluation
from podtune.training.metrics import Line, read_metrics
from podtune.training.output import RunFolder
from podtune.training.plan import Plan


class _Abandoned(Exception):
    pass


class Validator:
    """Its results are fields for the metrics. Every process makes the same calls."""

    def __init__(self, plan: Plan, program: TrainingProgram) -> None:
        assert plan.validation is not None
        self._program, self._evaluator = program, Evaluator(plan.validation, plan.given.batch_size)

    def before_steps(self, prefix: str = "") -> Dict[str, float]:
        """While there is nothing unsaved, so that a signal may simply end it."""
        return _fields(self._evaluator.score_with_progress(self._program), prefix)

    def between_steps(
        self, step: int, progress: Progress, signal: Callable[[], int]
    ) -> Dict[str, float]:
        """Gives up at a signal, whose sender may not wait long for the checkpoint."""

        def carry_on(done: int) -> None:
            if done < len(self._evaluator):
                if signal():
                    raise _Abandoned
                progress.update(step, f"validating, batch {done + 1}/{len(self._evaluator)}")

        try:
            carry_on(0)
            return _fields(self._evaluator.score(self._program, carry_on))
        except _Abandoned:
            return {}


def is_owed(plan: Plan, folder: RunFolder) -> bool:
    """Whether the checkpoint's step lacks a validation that is due, as after a signal."""
    checkpoint = folder.checkpoint
    return (
        checkpoint is not None
        and plan.validates_after(checkpoint.state.step)
        and "eval_loss" not in read_metrics(checkpoint.folder)[-1]
    )


def report(step: int, fields: Line, prefix: str = "") -> None:
    if f"{prefix}eval_loss" in fields:
        loss, matches = fields[f"{prefix}eval_loss"], fields[f"{prefix}eval_exact_match"]
        when = f"after step {step}" if step else "before training"
        stderr.print(f"Validation {when}: loss {loss:.4f}, exact match {matches:.1%}")


def _fields(evaluation: Evaluation, prefix: str = "") -> Dict[str, float]:
    return {
        f"{prefix}eval_loss": evaluation.loss,
        f"{prefix}eval_exact_match": evaluation.exact_match,
    }
