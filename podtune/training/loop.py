"""The training loop: load the model, take steps, validate, save, and export the result."""

import functools
import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from typing import Callable, Iterator, List, NoReturn, Optional

import numpy as np

from podtune.console import counted, printable, stderr, warn
from podtune.data.batches import Batch
from podtune.distributed.signals import STOPPING, handling
from podtune.errors import DivergedError, InputError, Interrupted
from podtune.programs.training import TrainingProgram
from podtune.progress import Progress
from podtune.training.checkpoints import RunState
from podtune.training.metrics import Line, read_metrics
from podtune.training.objectives import objective_of
from podtune.training.plot import save_plot
from podtune.training.run_folder import RunFolder
from podtune.training.setup import Plan
from podtune.training.start import initial_adapter
from podtune.training.state import ModelState, Stream

_SECONDS_BETWEEN_SAVES = 30 * 60
_SECONDS_BETWEEN_PLOTS = 2 * 60
_PROGRESS_LINES = 10
_MOST_SKIPPED_IN_A_ROW = 25  # So many point to the weights, and not to one odd batch.
_NOTICE = b"\nStopping once this step is saved. A second signal stops at once.\n"


class Trainer:
    """Every process of a job has one, and makes the same calls. Only the first uses the folder."""

    def __init__(self, plan: Plan, folder: RunFolder, state: RunState) -> None:
        """Build the program, and load the starting weights or the checkpoint."""
        self._plan, self._folder, self._state = plan, folder, state
        self._cluster = plan.job.cluster
        self._objective = objective_of(plan, state)
        self._model = self._load()
        self._program = self._model.program
        self._signals = _DeferredSignals(announce=self._cluster.is_first)
        self._initial_scores: Line = {}

    def run(self, settings_yaml: str) -> None:
        """Take the steps that remain, and write the model."""
        state = self._state
        with self._program:
            self._begin(settings_yaml)
            progress = Progress("Step", state.steps, done=state.step, lines=_PROGRESS_LINES)
            with self._signals.deferring(), progress:
                while state.step < state.steps:
                    metrics = self._step()
                    if self._plan.validates_after(state.step):
                        metrics.update(self._validate(progress))
                    is_due = self._cluster.on_first(functools.partial(self._record, metrics))
                    self._check_divergence()
                    if is_due or self._signal():
                        progress.show_pause("saving a checkpoint")
                        self._save()
                        self._stop_if_signalled()
                    self._show(metrics, progress)
            self._model.export(self._folder)

    def _step(self) -> Line:
        """Make one update, and return its metrics."""
        state = self._state
        started = time.perf_counter()
        state.step += 1
        rate = self._plan.schedule.rate(state.step)
        batch, result = self._objective.step(self._program, state.step, rate)
        of_pairs = {"margin": result.margin, "accuracy": result.accuracy}
        state.loss = state.loss if result.skipped else result.loss
        state.streak = state.streak + 1 if result.skipped else 0
        state.skipped_steps += result.skipped
        sides = (batch.segments, batch.source_segments)
        tokens = sum(int((segments > 0).sum()) for segments in sides if segments is not None)
        return {
            "step": state.step,
            "loss": result.loss,
            **(of_pairs if self._objective.preference else {}),
            "grad_norm": result.grad_norm,
            "learning_rate": rate,
            "tokens": tokens,
            "tokens_per_second": round(tokens / (time.perf_counter() - started), 1),
            "skipped": result.skipped,
            **(self._initial_scores if state.step == 1 else {}),
        }

    def _load(self) -> ModelState:
        job, state, seed = self._plan.job, self._state, self._plan.start.seed

        def build() -> ModelState:
            program = TrainingProgram(
                job.config,
                job.device,
                self._plan.optimiser,
                micro_batch_size=job.choices.micro_batch_size,
                sequence_length=self._plan.batches.row_length,
                seed=seed,
                recompute=job.choices.recompute,
                micro_batches_per_pass=job.choices.micro_batches_per_pass,
                scores=True,
                preference=self._objective.preference,
            )
            return ModelState(job, program)

        if state.step == 0 or self._objective.needs_starting_model:
            model = self._load_start(build)
            self._objective.study(model.program)
        else:  # A full run's checkpoint has every weight, but a LoRA run's does not.
            model = job.load(build) if job.config.lora else build()
        if state.step > 0:
            model.restore(self._folder.checkpoint, state)
        return model

    def _load_start(self, build: Callable[[], ModelState]) -> ModelState:
        job, base = self._plan.job, self._state.fingerprints["weights"]
        if self._state.step > 0 and job.source.location.repository and job.fingerprint != base:
            raise InputError(
                "The run has pairs that its reference has not yet scored, and that reference is "
                f"the model that it began with, which {job.source.name} is not. Give that one as "
                "--model, or keep the run's length and --eval_data as they were."
            )
        if job.config.lora is None:
            return job.load(build)
        adapter = self._cluster.on_all(lambda: initial_adapter(job, self._plan.start.seed, base))
        model = job.load(build)
        self._cluster.on_all(lambda: model.program.load(adapter))
        return model

    def _begin(self, settings_yaml: str) -> None:
        """Prepare the folder, and make any validation that is due before the next step."""
        state, on_first = self._state, self._cluster.on_first
        on_first(lambda: self._folder.begin(settings_yaml))
        if state.step == state.steps:  # A longer run may have been cut back to this checkpoint.
            self._check_divergence()
        if self._objective.validation_batches and state.step == 0:
            scores = self._validate()
            self._initial_scores = {f"initial_{name}": value for name, value in scores.items()}
            self._show_validation(scores)
        elif on_first(lambda: _lacks_validation(self._plan, self._folder)):
            scores = self._validate()
            on_first(lambda: self._folder.amend(scores))
            self._show_validation(scores)
        self._saved_step = state.step
        self._saved_at = self._plotted_at = time.monotonic()

    def _validate(self, progress: Optional[Progress] = None) -> Line:
        """Return the validation scores.

        Inside the loop, which passes `progress`, a signal ends this with no scores: its sender may
        not wait long for the checkpoint.
        """
        count = self._objective.validation_batches
        if progress is None:
            with Progress("Scoring batch", count) as own:
                return self._objective.validate(self._program, own.show)

        def before_batch(done: int) -> None:
            if done < count:
                if self._signal():
                    raise _Abandoned
                progress.update(self._state.step, f"validating, batch {done + 1}/{count}")

        try:
            before_batch(0)
            return self._objective.validate(self._program, before_batch)
        except _Abandoned:
            return {}

    def _record(self, metrics: Line) -> bool:
        """Write a step's metrics, and return whether a checkpoint is due."""
        state, every = self._state, self._plan.save_every
        self._folder.record(metrics)
        if state.step == state.steps:
            return True
        if state.streak:  # Weights that may have diverged must not push out sound ones.
            return False
        if every:
            return state.step // every > self._saved_step // every
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES

    def _show(self, metrics: Line, progress: Progress) -> None:
        step = self._state.step
        speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
        figures = [f"loss {metrics['loss']:.4f}", *_of_pairs(metrics), speed]
        progress.show(step, "  ".join(figures))
        self._show_validation(metrics)
        if self._state.streak == 1:
            warn(f"Skipped step {step}, whose loss or gradients were not finite.")
        if self._cluster.is_first and time.monotonic() > self._plotted_at + _SECONDS_BETWEEN_PLOTS:
            save_plot(self._folder.current)
            self._plotted_at = time.monotonic()

    def _show_validation(self, metrics: Line) -> None:
        if "eval_loss" in metrics:
            others = _of_pairs(metrics, "eval_") or [
                f"exact match {metrics['eval_exact_match']:.1%}"
            ]
            when = f"after step {self._state.step}" if self._state.step else "before training"
            stderr.print(f"Validation {when}: loss {metrics['eval_loss']:.4f}, {', '.join(others)}")

    def _signal(self) -> int:
        """Return the number of a signal that any process has received, or 0."""
        return max(self._cluster.gather(self._signals.received))

    def _stop_if_signalled(self) -> None:
        number = self._signal()
        if number:
            if self._folder.checkpoint is not None:
                saved = printable(str(self._folder.checkpoint.folder))
                stderr.print(f"Saved {saved}. To continue, run again with --resume true.")
            raise Interrupted(number)

    def _save(self) -> None:
        self._model.save(self._folder, self._state, self._require_finite)
        self._saved_step, self._saved_at = self._state.step, time.monotonic()

    def _check_divergence(self) -> None:
        """Raise if too many steps in a row were skipped, or if the last update ruined the model."""
        plan, step, streak = self._plan, self._state.step, self._state.streak
        is_last = step == self._state.steps
        # A short run cannot reach a long streak, but must not pass for a success either.
        if streak >= _MOST_SKIPPED_IN_A_ROW or (is_last and streak >= step / 2):
            steps = counted(streak, "step")
            self._diverged(f"the loss or gradients were not finite for {steps} in a row")
        if is_last:  # No later step will show what the last update did, so score some of its rows.
            rows = plan.job.choices.micro_batch_size * plan.workload.dp
            parts = (part[:rows] for part in plan.batches.at(step - streak) if part is not None)
            if not np.isfinite(self._program.score(Batch(*parts)).losses).all():
                self._diverged("the loss is not finite after the last update")

    def _require_finite(self, weights: Stream) -> Stream:
        """Pass the weights on, and raise at one that is not finite."""
        for name, tensor in weights:
            if not all(extreme.isfinite() for extreme in tensor.aminmax()):  # Both propagate NaN.
                self._diverged(f"{name} is no longer finite")
            yield name, tensor

    def _diverged(self, cause: str) -> NoReturn:
        is_exact = self._plan.job.device.precision == "float32"
        cure = "add --warmup_steps" + ("" if is_exact else ", or use --precision float32")
        raise DivergedError(
            f"Stopped at step {self._state.step} without saving a model: {cause}. "
            f"Lower --learning_rate or {cure}. To use the same --output, add --overwrite true."
        )


def _of_pairs(metrics: Line, prefix: str = "") -> List[str]:
    if f"{prefix}margin" not in metrics:
        return []
    return [
        f"margin {metrics[f'{prefix}margin']:.3f}",
        f"accuracy {metrics[f'{prefix}accuracy']:.0%}",
    ]


def is_complete(plan: Plan, folder: RunFolder, state: RunState) -> bool:
    """Return whether an earlier start took every step, validated and wrote the model."""
    return state.step == state.steps and folder.has_results and not _lacks_validation(plan, folder)


def _lacks_validation(plan: Plan, folder: RunFolder) -> bool:
    """Return whether the checkpoint's step missed a validation, as after a signal."""
    checkpoint = folder.checkpoint
    return (
        checkpoint is not None
        and plan.validates_after(checkpoint.state.step)
        and "eval_loss" not in read_metrics(checkpoint.folder)[-1]
    )


class _Abandoned(Exception):
    """A signal has cut a validation short."""


class _DeferredSignals:
    """Notes the first signal, so that the step can be saved, and raises at the second."""

    def __init__(self, *, announce: bool) -> None:
        self.received = 0  # The first signal's number.
        self._announce = announce

    @contextmanager
    def deferring(self) -> Iterator[None]:
        with handling(self._handle, *STOPPING):
            yield
        if self.received:
            raise Interrupted(self.received)

    def _handle(self, number: int, _: object) -> None:
        if not self.received:
            self.received = number
            if self._announce and sys.__stderr__:  # Without that, 2 may be one of our files.
                with suppress(OSError):  # The terminal or the reader of our pipe may have gone.
                    os.write(2, _NOTICE)  # The console may be in the middle of a write.
        elif number != signal.SIGHUP:  # One hang-up comes from both the shell and the kernel.
            raise Interrupted(number)
