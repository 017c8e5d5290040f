"""The training program, and the host's part in a step."""

import enum
import functools
import math
from typing import Any, Callable, Dict, Iterator, List, Mapping, NamedTuple, Optional, Tuple

import numpy as np
import popxl
import torch

from modelling import ModelConfig
from modelling.stages import stages_of
from podtune.data.batches import Batch
from podtune.device import Device
from podtune.programs.control import Switch
from podtune.programs.micro_batches import MicroBatches
from podtune.programs.optimiser import AdamW, Optimiser
from podtune.programs.passes import Pass
from podtune.programs.preference import Preference
from podtune.programs.program import Program
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas
from podtune.programs.scoring import Scorer, Scores

__all__ = ["AdamW", "StepResult", "TrainingProgram"]

_FIRST_LOSS_SCALE = 2.0**12
_STEPS_BEFORE_DOUBLING = 500


class _Mode(enum.IntEnum):
    ACCUMULATE, MEASURE, UPDATE, DISCARD, SCORE = range(5)


class StepResult(NamedTuple):
    loss: float  # the mean over the supervised tokens or the pairs, before the update
    grad_norm: float  # before clipping
    skipped: bool  # not finite, so the weights and moments are untouched
    margin: Optional[float] = None  # These two are means over pairs.
    accuracy: Optional[float] = None


class TrainingProgram(Program):
    def __init__(
        self,
        config: ModelConfig,
        device: Device,
        optimiser: AdamW,
        *,
        micro_batch_size: int,
        sequence_length: int,
        seed: int,
        recompute: bool = False,
        micro_batches_per_pass: int = 1,
        scores: bool = False,
        preference: Optional[Preference] = None,
    ) -> None:
        """Build and compile the training program.

        More micro-batches in a pass load the weights less often, and keep more activations.
        Only with `scores` does it have the branch that `score` runs.
        """
        extent = (micro_batch_size, sequence_length)
        self._seed, self._max_norm = seed, optimiser.max_grad_norm
        self._updates = self._steady_steps = 0
        self._gradients_are_zero = False
        self._scales_loss = device.precision == "float16"
        self._loss_scale = _FIRST_LOSS_SCALE if self._scales_loss else 1.0

        stages, replicas = stages_of(config), Replicas(config)
        ir = device.new_ir(replicas.count, training=True)
        ir.num_host_transfers = micro_batches_per_pass
        with ir.main_graph, popxl.in_sequence():
            self._optimiser = state = Optimiser(config, stages, optimiser, device)
            pairs = preference.pairs_per_row if preference else 0
            self._batches = MicroBatches(config, micro_batches_per_pass, *extent, pairs)
            self._pass = Pass(
                config, stages, state.weights, state.gradients, self._batches, recompute, preference
            )
            for stage, traced in zip(stages, self._pass.traced):
                for tensors in state.tensors:
                    tensors.add(stage, traced.factories)
            branches = [self._pass.branch, state.measure, state.update, state.discard]
            if scores:
                self._scorer = Scorer(config, state.weights, *extent)
                branches.append(self._scorer.branch)
            switch = Switch(replicas, branches)
        super().__init__(config, device, device.compile(ir, training=True), switch)

    def load(self, read: Callable[[str], torch.Tensor], kind: str = "weights") -> None:
        """Fill one kind of tensor, asking for each by its name.

        The kinds are the trained `weights`, their two moments, and the `frozen` weights.
        """
        weights = self._optimiser.weights
        targets = [weights] if kind == "frozen" else [self._remote(kind)]
        targets += [weights] * (kind == "weights")
        variables = [tensors.variables for tensors in dict.fromkeys(targets)]
        names = [n for n in self._parameters if self.config.trains(n) != (kind == "frozen")]
        self._write(read, {name: [v[name] for v in variables] for name in names})

    @property
    def counters(self) -> Dict[str, Any]:
        """The state that a checkpoint needs beside the weights and the moments."""
        return {
            "updates": self._updates,
            "loss_scale": self._loss_scale,
            "steady_steps": self._steady_steps,
        }

    @counters.setter
    def counters(self, saved: Mapping[str, Any]) -> None:
        self._updates, self._steady_steps = saved["updates"], saved["steady_steps"]
        if self._scales_loss:
            self._loss_scale = saved["loss_scale"]

    def step(
        self,
        batch: Batch,
        number: int,
        learning_rate: float,
        reference: Optional[np.ndarray] = None,
    ) -> StepResult:
        """Make one update from any number of rows. `number` seeds the dropout masks.

        Preferences need a `reference`, as `Preference.weigh` takes it.
        """
        (loss, *of_pairs), norm = self._gradients(batch, number, reference)
        while math.isfinite(loss) and not math.isfinite(norm) and self._loss_scale > 1:
            # Only the scale overflowed, so the batch is tried again rather than lost.
            self._loss_scale, self._steady_steps = self._loss_scale / 2, 0
            (loss, *of_pairs), norm = self._gradients(batch, number, reference)
        if not math.isfinite(loss + norm):
            return StepResult(loss, norm, True, *of_pairs)

        clipping = max(1.0, (norm + 1e-6) / self._max_norm) if self._max_norm else 1.0
        self._updates += 1
        scalars = (learning_rate, self._updates, self._loss_scale * clipping)
        self._run(_Mode.UPDATE, {self._optimiser.scalars: scalars})
        self._gradients_are_zero = True
        self._steady_steps += 1
        if self._scales_loss and self._steady_steps % _STEPS_BEFORE_DOUBLING == 0:
            self._loss_scale *= 2
        return StepResult(loss, norm, False, *of_pairs)

    def score(self, batch: Batch) -> Scores:
        return self._scorer.score(batch, functools.partial(self._run, _Mode.SCORE))

    def tensors(self, kind: str = "weights") -> Iterator[Tuple[str, torch.Tensor]]:
        """Yield the trained weights, or moments, whole and in float32, by their names in a file."""
        for name in filter(self.config.trains, self._parameters):
            shards = self._device.read(self._session, self._remote(kind).variables[name])
            pieces = self.config.stored(name).take_apart(self._parameters[name].join(shards))
            for stored_name, piece in pieces.items():
                yield stored_name, torch.empty(piece.shape).copy_(piece)

    def _remote(self, kind: str) -> RemoteTensors:
        return self._optimiser.masters if kind == "weights" else self._optimiser.moments[kind]

    def _gradients(
        self, batch: Batch, number: int, reference: Optional[np.ndarray]
    ) -> Tuple[List[float], float]:
        """Accumulate the gradient of the batch's mean loss. Return the means, and the norm."""
        if not self._gradients_are_zero:
            self._run(_Mode.DISCARD, {})
        self._gradients_are_zero = False
        count = max(1, int((batch.labels >= 0).sum()))
        streamed = {self._batches.stream: self._batches.cut(batch)[1]}
        if self._batches.reference and reference is not None:
            count = int(batch.segments.max(axis=1).sum()) // 2
            streamed[self._batches.reference] = self._batches.cut_reference(reference)
        totals = np.zeros(self._pass.loss.shape or 1)
        for index, micro_batches in enumerate(zip(*streamed.values())):
            seeds = [
                np.random.SeedSequence([self._seed, number, index, copy]).generate_state(2)
                for copy in range(self._replicas.dp)
            ]
            inputs = {
                **dict(zip(streamed, micro_batches)),
                self._pass.seed: seeds,
                self._pass.loss_weight: self._loss_scale / count,
            }
            totals += self._run(_Mode.ACCUMULATE, inputs)[self._pass.loss]
        squared_norm = self._run(_Mode.MEASURE, {})[self._optimiser.squared_norm]
        return (totals / count).tolist(), math.sqrt(squared_norm) / self._loss_scale
