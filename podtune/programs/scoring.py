"""Score each token, without dropout or gradients: as a program, or as a branch of training."""

import functools
from typing import Any, Callable, Dict, Mapping, NamedTuple

import numpy as np
import popxl
import torch
from popxl import ops

from modelling import ModelConfig
from modelling.layers.head import ScoringHead
from modelling.stages import run_stages, stages_of
from podtune.data.batches import Batch
from podtune.device import Device
from podtune.programs.control import Switch, run_stage, trace
from podtune.programs.micro_batches import MicroBatches
from podtune.programs.program import Program
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas


class Scores(NamedTuple):
    """Both have the shape of a batch's labels, and are zero where there is no label."""

    losses: np.ndarray
    hits: np.ndarray  # the label is the model's first choice


class Scorer:
    """The graphs that score one micro-batch on each copy of the model, and the host's part."""

    def __init__(self, config: ModelConfig, weights: RemoteTensors, rows: int, length: int) -> None:
        self._weights, self._replicas = weights, Replicas(config)
        self._batches = MicroBatches(config, 1, rows, length)
        self.stages = stages_of(config, ScoringHead)
        self.traced = trace(self.stages, self._batches.specs)
        shape = (self._replicas.dp, len(Scores._fields), rows * length)
        self._results = popxl.d2h_stream(shape, popxl.float32, "scores")

    def branch(self) -> None:
        scores = run_stages(
            self.stages,
            self._batches.fields(ops.host_load(self._batches.stream)),
            lambda n, x, others: run_stage(
                self.stages[n], self.traced[n], self._weights, x, others
            ),
        )
        gathered = self._replicas.gather_from_copies(scores)
        ops.host_store(self._results, gathered.reshape(self._results.shape))

    def score(self, batch: Batch, run: Callable[[Mapping[Any, Any]], Dict[Any, Any]]) -> Scores:
        """Score a batch, calling `run` to run the branch on each micro-batch."""
        labelled, runs = self._batches.cut(batch)
        scores = np.zeros((len(Scores._fields), *batch.labels.shape), np.float32)
        if len(runs):
            by_copy = np.concatenate([run({self._batches.stream: r})[self._results] for r in runs])
            rows = by_copy.swapaxes(0, 1).reshape(len(scores), -1, batch.labels.shape[1])
            scores[:, labelled] = rows[:, : labelled.sum()]
        return Scores(scores[0], (scores[1] > 0) & (batch.labels >= 0))


class ScoringProgram(Program):
    def __init__(
        self, config: ModelConfig, device: Device, *, micro_batch_size: int, sequence_length: int
    ) -> None:
        ir = device.new_ir(Replicas(config).count)
        with ir.main_graph, popxl.in_sequence():
            self._weights = RemoteTensors("weights", frozen_too=True)
            self._scorer = Scorer(config, self._weights, micro_batch_size, sequence_length)
            for stage, traced in zip(self._scorer.stages, self._scorer.traced):
                self._weights.add(stage, traced.factories)
            switch = Switch(Replicas(config), [self._scorer.branch])
        super().__init__(config, device, device.compile(ir), switch)

    def load(self, read: Callable[[str], torch.Tensor]) -> None:
        """Fill the weights, asking for one tensor at a time by its name in a checkpoint."""
        self._write(read, {name: [variable] for name, variable in self._weights.variables.items()})

    def score(self, batch: Batch) -> Scores:
        return self._scorer.score(batch, functools.partial(self._run, 0))
