"""The training loop: from a plan, or a checkpoint, to a saved model."""

import functools
import time
from typing import Any, Dict, Iterable, Mapping, Tuple

import torch

from podtune.console import printable, stderr, warn
from podtune.distributed.cluster import Cluster
from podtune.errors import Interrupted
from podtune.programs.training import AdamW, TrainingProgram
from podtune.progress import Progress
from podtune.training import divergence, validation
from podtune.training.interruption import DeferredSignals
from podtune.training.manifest import State
from podtune.training.output import RunFolder
from podtune.training.plan import Plan
from podtune.training.plot import save_plot
from podtune.training.saved_model import ADAPTER, MODEL
from podtune.training.tensors import KINDS, Stream, write_adapter, write_model, write_tensors
from podtune.training.transfer import shared_reader, write_on_first

_SECONDS_BETWEEN_SAVES = 30 * 60
_SECONDS_BETWEEN_PLOTS = 2 * 60
_PLAIN_LINES = 10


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
            scores=True,
        )
        self._validator = validation.Validator(plan, self._program) if settings.validates else None
        self._initial_scores: Dict[str, float] = {}
        self._signals = DeferredSignals(announce=cluster.is_first)

    def run(self) -> None:
        """Brings the state to the end of the run, and writes the model."""
        with self._program:
            self._load()
            self._cluster.on_first(lambda: self._folder.begin(self._settings))
            if self._state.step == self._state.steps:  # It may have been meant to go further.
                divergence.check_step(self._plan, self._state, self._program)
            self._validate_start()
            self._take_steps()
            write_on_first(self._program, self._cluster, ["weights"], self._write_results)

    def _load(self) -> None:
        start, program, state = self._plan.start, self._program, self._state
        if state.step == 0:
            self._cluster.on_all(lambda: start.load_into(program))
            return
        reader = functools.partial(shared_reader, self._cluster, self._folder.checkpoint)
        self._cluster.on_all(functools.partial(start.load_frozen, program, reader("weights")))
        for kind in KINDS if state.step < state.steps else ["weights"]:
            program.load(reader(kind), kind=kind)
        program.counters = {**program.counters, **state.counters}

    def _validate_start(self) -> None:
        if self._validator is None:
            return
        if self._state.step == 0:
            self._initial_scores = self._validator.before_steps("initial_")
            validation.report(0, self._initial_scores, "initial_")
        elif self._cluster.on_first(lambda: validation.is_owed(self._plan, self._folder)):
            scores = self._validator.before_steps()
            self._cluster.on_first(lambda: self._folder.amend(scores))
            validation.report(self._state.step, scores)

    def _take_steps(self) -> None:
        state = self._state
        self._saved_step = state.step
        self._saved_at = self._plotted_at = time.monotonic()
        progress = Progress("Step", state.steps, done=state.step, lines=_PLAIN_LINES)
        with self._signals, progress:
            while state.step < state.steps:
                metrics = self._step()
                if self._validator and self._plan.validates_after(state.step):
                    metrics.update(
                        self._validator.between_steps(state.step, progress, self._signal)
                    )
                is_due = self._cluster.on_first(functools.partial(self._record, metrics))
                divergence.check_step(self._plan, state, self._program)
                # Saving comes before printing: a Ctrl-C may also have ended the reader of a pipe.
                if is_due or self._signal():
                    progress.show_pause("saving a checkpoint")
                    self._save()
                    self._stop_if_asked()
                self._show(metrics, progress)

    def _step(self) -> Dict[str, Any]:
        state = self._state
        started = time.perf_counter()
        state.step += 1
        batch, rate = self._plan.batches.at(state.step), self._plan.learning_rate(state.step)
        result = self._program.step(batch, state.step, rate)
        state.loss = state.loss if result.skipped else result.loss
        state.streak = state.streak + 1 if result.skipped else 0
        state.skipped_steps += result.skipped
        sides = (batch.segments, batch.source_segments)
        tokens = sum(int((segments > 0).sum()) for segments in sides if segments is not None)
        return {
            "step": state.step,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "learning_rate": rate,
            "tokens": tokens,
            "tokens_per_second": round(tokens / (time.perf_counter() - started), 1),
            "skipped": result.skipped,
            **(self._initial_scores if state.step == 1 else {}),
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

    def _show(self, metrics: Dict[str, Any], progress: Progress) -> None:
        step = self._state.step
        speed = f"{metrics['tokens_per_second']:,.0f} tokens/s"
        progress.show(step, f"loss {metrics['loss']:.4f}  {speed}")
        validation.report(step, metrics)
        if self._state.streak == 1:
            warn(f"Skipped step {step}, whose loss or gradients were not finite.")
        if self._cluster.is_first and time.monotonic() > self._plotted_at + _SECONDS_BETWEEN_PLOTS:
            save_plot(self._folder.current)
            self._plotted_at = time.monotonic()

    def _signal(self) -> int:
        """The number of one that any process has received, or 0."""
        return max(self._cluster.gather(self._signals.received))

    def _stop_if_asked(self) -> None:
        number = self._signal()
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
        weights = divergence.checked(self._plan, self._state, streams["weights"])
        with self._folder.adding_checkpoint(self._state) as folder:
            write_tensors(folder, self._plan.start, {**streams, "weights": weights})

    def _write_results(self, streams: Mapping[str, Stream]) -> None:
        start = self._plan.start
        weights: Iterable[Tuple[str, torch.Tensor]] = streams["weights"]
        if self._settings.lora_rank:
            weights = list(weights)
            with self._folder.adding(ADAPTER) as folder:
                write_adapter(folder, start, weights)
        with self._folder.adding(MODEL) as folder:
            write_model(folder, start, weights, self._settings.save_precision)
