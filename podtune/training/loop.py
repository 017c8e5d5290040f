"""The training loop: load the model, take steps, validate, save, and export the result."""

import time
from typing import Callable, NamedTuple, NoReturn, Optional, Set

import numpy as np

from podtune.console import counted, insist, stderr, warn
from podtune.data.batches import Batch
from podtune.errors import DivergedError, InputError, Interrupted, RunError
from podtune.programs.training import TrainingProgram
from podtune.progress import Progress
from podtune.results import Callback
from podtune.training.checkpoints import RunState
from podtune.training.deferred_signals import DeferredSignals
from podtune.training.metrics import INITIAL, STOPPED, Line, read_metrics
from podtune.training.objectives import objective_of
from podtune.training.plot import save_plot
from podtune.training.run_folder import CardWriter, RunFolder
from podtune.training.setup import Plan
from podtune.training.start import initial_adapter, start_fingerprint
from podtune.training.state import ModelState, Stream
from podtune.training.stopping import CALLBACK, Listener, earlier_stop, reason_to_stop
from podtune.training.wording import figure, is_telling, label, scores_of

_SECONDS_BETWEEN_SAVES = 30 * 60
_SECONDS_BETWEEN_PLOTS = 2 * 60
_PROGRESS_LINES = 10
_MOST_SKIPPED_IN_A_ROW = 25  # So many point to the weights, and not to one odd batch.


class Remaining(NamedTuple):
    """What a start has yet to do. With LoRA, `model` stands for `adapter/` too."""

    stopped_by: Optional[str]  # What has ended the run early, so that no steps remain.
    validation: bool  # Of the checkpoint's step, which a signal cut short.
    best: bool
    model: bool

    @property
    def is_nothing(self) -> bool:
        return not (self.best or self.model)


def remaining(plan: Plan, folder: RunFolder, state: RunState) -> Remaining:
    checkpoint, stop = folder.checkpoint, earlier_stop(plan, folder.checkpoint)
    validation = (
        checkpoint is not None
        and plan.validates_after(state.step, stops=stop is not None)
        and "eval_loss" not in read_metrics(checkpoint.folder)[-1]
    )
    has_steps = stop is None and state.step < state.steps
    model = has_steps or validation or not folder.has_results
    return Remaining(stop, validation, folder.lacks_best(state.step), model)


class _Verdict(NamedTuple):
    """What the first process makes of a step."""

    stopped_by: Optional[str]
    is_best: bool
    is_save_due: bool
    has_callback_raised: bool


class Trainer:
    """Every process of a job has one, and makes the same calls. Only the first uses the folder."""

    def __init__(
        self, plan: Plan, folder: RunFolder, state: RunState, callback: Optional[Callback] = None
    ) -> None:
        """Build the program, and load the starting weights or the checkpoint."""
        self._plan, self._folder, self._state = plan, folder, state
        self._cluster = plan.job.cluster
        self._objective = objective_of(plan, state)
        self._model = self._load()
        self._program = self._model.program
        self._signals = DeferredSignals(announce=self._cluster.is_first)
        self._listener = Listener(callback)
        self._initial_scores: Line = {}
        self._shown_scores: Set[str] = set()
        self._stopped_by: Optional[str] = None

    def run(self, left: Remaining, settings_yaml: str, card: CardWriter) -> Optional[str]:
        """Take the steps that remain, and write the model. Return what stopped the run early."""
        state, self._stopped_by = self._state, left.stopped_by
        with self._program:
            self._cluster.on_first(lambda: self._folder.begin(settings_yaml, card))
            self._catch_up(left)
            if not self._is_over:
                progress = Progress("Step", state.steps, done=state.step, lines=_PROGRESS_LINES)
                with self._signals.deferring(), progress:
                    while not self._is_over:
                        self._advance(progress)
            if left.model:
                self._model.export(self._folder)
        return self._stopped_by

    @property
    def _is_over(self) -> bool:
        return self._state.step == self._state.steps or self._stopped_by is not None

    def _advance(self, progress: Progress) -> None:
        """Take a step, and do all that is due after it."""
        plan, step, metrics = self._plan, self._state.step + 1, self._step()
        if plan.validates_after(step):
            metrics.update(self._validate(progress))
        verdict = self._on_first(self._record, metrics)
        if verdict.stopped_by == CALLBACK:
            if plan.validates_after(step, stops=True) and "eval_loss" not in metrics:
                metrics.update(self._validate(progress))
            verdict = self._on_first(self._amend, {**metrics, STOPPED: True})
        self._stopped_by = verdict.stopped_by
        self._check_divergence()
        if verdict.is_best:  # First, so that no checkpoint has a best step that was never written.
            progress.show_pause("saving the best step")
            self._model.export_best(self._folder, self._require_finite)
        if verdict.is_save_due or self._signal():
            progress.show_pause("saving a checkpoint")
            self._save()
            self._stop_if_interrupted(verdict.has_callback_raised)
        self._show(metrics, progress)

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
        if self._objective.preference:
            self._require_same_reference()
        if job.config.lora is None:
            return job.load(build)
        adapter = self._cluster.on_all(lambda: initial_adapter(job, self._plan.start.seed, base))
        model = job.load(build)
        self._cluster.on_all(lambda: model.program.load(adapter))
        return model

    def _require_same_reference(self) -> None:
        job = self._plan.job
        found = start_fingerprint(job)
        if self._state.fingerprints.setdefault("reference", found) != found:
            raise InputError(
                "The run has pairs that its reference has not yet scored, and that reference is "
                f"the model that it began with, which {job.source.name} is not. Give that one as "
                "--model, or keep the run's length and --eval_data as they were."
            )

    def _catch_up(self, left: Remaining) -> None:
        """Make any validation, and write any `best/`, that is due before the next step."""
        state = self._state
        self._saved_step = state.step
        self._saved_at = self._plotted_at = time.monotonic()
        if self._is_over:  # A longer run may have been cut back to this checkpoint.
            self._check_divergence()
        if self._objective.validation_batches and state.step == 0:
            scores = self._validate()
            self._initial_scores = {INITIAL + name: value for name, value in scores.items()}
            self._show_validation(scores)
        elif left.validation:
            scores = self._validate()
            verdict = self._on_first(self._amend, {"step": state.step, **scores})
            self._stopped_by = self._stopped_by or verdict.stopped_by
            self._show_validation(scores)
        if self._cluster.on_first(lambda: self._folder.lacks_best(state.step)):
            self._model.export_best(self._folder, self._require_finite)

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

    def _on_first(self, write: Callable[[Line], _Verdict], metrics: Line) -> _Verdict:
        return _Verdict(*self._cluster.on_first(lambda: write(metrics)))

    def _record(self, metrics: Line) -> _Verdict:
        """Write a step's metrics, and give them to the callback."""
        self._folder.record(metrics)
        return self._judge({**metrics, STOPPED: self._listener.wants_to_stop(metrics)})

    def _amend(self, metrics: Line) -> _Verdict:
        self._folder.amend(metrics)
        return self._judge(metrics)

    def _judge(self, metrics: Line) -> _Verdict:
        stop = reason_to_stop(self._plan, metrics, self._folder.validations)
        has_raised = self._listener.error is not None
        is_due = stop is not None or has_raised or self._is_save_due()
        return _Verdict(stop, self._folder.lacks_best(self._state.step), is_due, has_raised)

    def _is_save_due(self) -> bool:
        state, every = self._state, self._plan.save_every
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
        names = [name for name in ("loss", "margin", "accuracy") if name in metrics]
        figures = [f"{name} {figure(name, metrics[name])}" for name in names]
        progress.show(step, "  ".join([*figures, speed]), is_last=self._is_over)
        self._show_validation(metrics)
        if self._state.streak == 1:
            warn(f"Skipped step {step}, whose loss or gradients were not finite.")
        if self._cluster.is_first and time.monotonic() > self._plotted_at + _SECONDS_BETWEEN_PLOTS:
            save_plot(self._folder.current)
            self._plotted_at = time.monotonic()

    def _show_validation(self, metrics: Line) -> None:
        scores = scores_of(metrics)
        self._shown_scores.update(name for name in scores if is_telling(name, [scores[name]]))
        shown = [f"{label(n)} {figure(n, v)}" for n, v in scores.items() if n in self._shown_scores]
        if shown:
            when = f"after step {self._state.step}" if self._state.step else "before training"
            stderr.print(f"Validation {when}: {', '.join(shown)}")

    def _signal(self) -> int:
        """Return the number of a signal that any process has received, or 0."""
        return max(self._cluster.gather(self._signals.received))

    def _stop_if_interrupted(self, has_callback_raised: bool) -> None:
        number = self._signal()
        if not (number or has_callback_raised):
            return
        if self._folder.checkpoint is not None:
            saved = self._folder.checkpoint.folder
            insist(f"Saved {saved}. To continue, run again with --resume true.")
        if number:
            raise Interrupted(number)
        raise self._listener.error or RunError("The callback failed on the first process.")

    def _save(self) -> None:
        self._model.save(self._folder, self._state, self._require_finite)
        self._saved_step, self._saved_at = self._state.step, time.monotonic()

    def _check_divergence(self) -> None:
        """Raise if too many steps in a row were skipped, or if the last update ruined the model."""
        plan, step, streak = self._plan, self._state.step, self._state.streak
        is_last = self._is_over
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
        best = self._folder.best
        kept = f" {best.path} holds step {best.step}." * (best.step is not None)
        raise DivergedError(
            f"Stopped at step {self._state.step} without saving a model: {cause}. "
            f"Lower --learning_rate or {cure}. To use the same --output, add --overwrite true."
            + kept
            * (not self._folder.is_replacing)
        )


class _Abandoned(Exception):
    """A signal has cut a validation short."""
