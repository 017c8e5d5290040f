"""The training loop: from a plan, or a checkpoint, to a saved model."""

import functools
import time
from typing import Any, Dict, Mapping

from podtune.checkpoints.manifest import State
from podtune.checkpoints.tensors import KINDS, Stream, write_tensors
from podtune.cluster import Cluster
from podtune.console import counted, printable, stderr, warn
from podtune.errors import Interrupted, RunError
from podtune.files.export import export_model
from podtune.finetuning.interruption import DeferredSignals
from podtune.finetuning.output import RunFolder
from podtune.finetuning.plan import Plan
from podtune.finetuning.progress import StepProgress
from podtune.finetuning.transfer import restore, write_on_first
from podtune.programs.training import AdamW, TrainingProgram

_LONGEST_STREAK = 25  # So many skipped steps in a row blame the weights, not one odd batch.
_SECONDS_BETWEEN_SAVES = 30 * 60


class Trainer:
    """Every process of a job has one, and makes the same calls. Only the first uses the folder."""

    def __init__(self, plan: Plan, cluster: Cluster, folder: RunFolder, state: State) -> None:
        self._plan, self._cluster, self._folder, self._state = plan, cluster, folder, state
        self._settings = settings = plan.settings
        optimiser = AdamW(
            beta1=settings.adam_beta1,
            beta2=settings.adam_beta2,
            eps=settings.adam_epsilon,
            weight_decay=settings.weight_decay,
            max_grad_norm=settings.max_grad_norm,
        )
        self._program = TrainingProgram(
            plan.config,
            plan.device,
            optimiser,
            micro_batch_size=plan.choices.micro_batch_size,
            sequence_length=plan.sequence_length,
            seed=settings.seed,
            recompute=plan.choices.recompute,
            micro_batches_per_pass=plan.choices.micro_batches_per_pass,
        )

    def run(self) -> None:
        """Brings the state to the end of the run, and writes the model."""
        with self._program:
            self._load()
            self._cluster.on_first(lambda: self._folder.begin(self._settings))
            self._take_steps()
            write_on_first(self._program, self._cluster, ["weights"], self._write_model)

    def _load(self) -> None:
        plan, program, state = self._plan, self._program, self._state
        if state.step == 0:
            self._cluster.on_all(lambda: plan.source.weights(plan.config).load_into(program))
            return
        for kind in KINDS if state.step < state.steps else ["weights"]:
            restore(program, self._cluster, self._folder.checkpoint, kind)
        program.counters = {**program.counters, **state.counters}

    def _take_steps(self) -> None:
        state = self._state
        self._saved_step, self._saved_at = self._state.step, time.monotonic()
        signals = DeferredSignals(announce=self._cluster.is_first)
        with signals, StepProgress(state.step, state.steps) as progress:
            while state.step < state.steps:
                metrics = self._step()
                is_due = self._cluster.on_first(functools.partial(self._record, metrics))
                self._check_streak()
                # Saving comes before printing: a Ctrl-C may also have ended the reader of a pipe.
                if is_due or max(self._cluster.gather(signals.received)):
                    progress.show_saving()
                    self._save()
                    self._stop_if_asked(signals)
                progress.show(state.step, metrics["loss"], metrics["tokens_per_second"])
                if state.streak == 1:
                    warn(f"Skipped step {state.step}, whose loss or gradients were not finite.")

    def _step(self) -> Dict[str, Any]:
        state = self._state
        started = time.perf_counter()
        state.step += 1
        batch, rate = self._plan.batches.at(state.step), self._plan.learning_rate(state.step)
        result = self._program.step(batch, state.step, rate)
        state.loss = state.loss if result.skipped else result.loss
        state.streak = state.streak + 1 if result.skipped else 0
        state.skipped_steps += result.skipped
        tokens = int((batch.segments > 0).sum())
        return {
            "step": state.step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "learning_rate": rate,
            "tokens": tokens,
            "tokens_per_second": round(tokens / (time.perf_counter() - started), 1),
            "skipped": result.skipped,
        }

    def _record(self, metrics: Mapping[str, Any]) -> bool:
        """Returns whether a checkpoint is due."""
        state, every = self._state, self._settings.save_every
        self._folder.record(metrics)
        if state.step == state.steps:
            return True
        if state.streak:  # Weights that may have diverged must not push out sound ones.
            return False
        if every:
            return state.step // every > self._saved_step // every
        return time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES

    def _check_streak(self) -> None:
        step, steps, streak = self._state.step, self._state.steps, self._state.streak
        # A short run cannot reach a long streak, but must not pass for a success either.
        if streak >= _LONGEST_STREAK or (step == steps and streak >= steps / 2):
            is_exact = self._settings.precision == "float32"
            raise RunError(
                f"Stopped at step {step} without saving a model: the loss or gradients were not "
                f"finite for {counted(streak, 'step')} in a row. Lower --learning_rate or add "
                f"--warmup_steps{'' if is_exact else ', or use --precision float32'}. "
                "To use the same --output, add --overwrite true."
            )

    def _stop_if_asked(self, signals: DeferredSignals) -> None:
        number = max(self._cluster.gather(signals.received))
        if number:
            if self._folder.checkpoint is not None:
                saved = printable(str(self._folder.checkpoint.folder))
                stderr.print(f"Saved {saved}. To continue, run again with --resume true.")
            raise Interrupted(number)

    def _save(self) -> None:
        self._state.counters = self._program.counters
        write_on_first(self._program, self._cluster, KINDS, self._write_checkpoint)
        self._saved_step, self._saved_at = self._state.step, time.monotonic()

    def _write_checkpoint(self, streams: Mapping[str, Stream]) -> None:
        with self._folder.adding_checkpoint(self._state) as folder:
            write_tensors(folder, self._plan.source, self._plan.config, streams)

    def _write_model(self, streams: Mapping[str, Stream]) -> None:
        plan, precision = self._plan, self._settings.save_precision
        with self._folder.adding_model() as folder:
            export_model(folder, plan.source, plan.config, streams["weights"], precision)
