"""A pass: some micro-batches forwards and backwards, one stage at a time, adding up gradients.

A stage's weights are loaded once for all the micro-batches of a pass.
"""

import functools
from typing import List, Sequence

import popxl
from popxl import Tensor, TensorSpec, ops
from popxl_addons import NamedTensors
from popxl_addons.transforms.batch_serialisation import BatchSerialResult

from modelling import ModelConfig
from modelling.stages import Stage

from .control import for_each, load_code
from .forward import trace
from .loops import Loops, Phase
from .micro_batches import MicroBatches
from .remote import RemoteTensors
from .replicas import Replicas

_SEED = TensorSpec((2,), popxl.uint32)


class Pass:
    def __init__(
        self,
        config: ModelConfig,
        stages: Sequence[Stage],
        weights: RemoteTensors,
        gradients: RemoteTensors,
        batches: MicroBatches,
        recompute: bool,
    ) -> None:
        self._config, self._replicas, self._head = config, Replicas(config), stages[-1]
        self._weights, self._gradients = weights, gradients
        self.seed = popxl.h2d_stream(_SEED.shape, _SEED.dtype, "seed")
        self.loss_weight = popxl.h2d_stream((), popxl.float32, "loss_weight")
        self.loss = popxl.d2h_stream((), popxl.float32, "loss")
        self.traced = trace(stages, batches.specs, seed=_SEED if config.draws_masks else None)
        self._loops = Loops(config, stages, self.traced, batches, recompute)

    def run(self) -> None:
        """Sends the host the sum of the tokens' losses. Each counts `loss_weight` in gradients."""
        seed = self._replicas.receive(self.seed)
        self._loops.receive.graph.call(0)
        for phase in self._loops.phases:
            (seed,) = for_each(phase.stage.repeat, functools.partial(self._forward, phase), seed)
        loss, zero = ops.init((), popxl.float32), popxl.constant(0)
        weight = self._replicas.receive(self.loss_weight)
        self._add_gradients(self._head, self._loops.head, zero, weight, loss)
        ops.host_store(self.loss, self._replicas.sum_over_copies(loss))
        for stage, _, _, backward in reversed(self._loops.phases):
            if backward:
                layer = functools.partial(self._add_gradients, stage, backward)
                for_each(stage.repeat, layer, backwards=True)

    def _forward(self, phase: Phase, index: Tensor, seed: Tensor) -> List[Tensor]:
        own_seed, seed = ops.split_random_seed(seed)
        seeds = [own_seed] if phase.seeded else []
        load_code(self._config, phase.forward.graph.graph)
        phase.forward.graph.bind(self._shared(phase.stage, index)).call(index, *seeds)
        return [seed]

    def _add_gradients(
        self, stage: Stage, loop: BatchSerialResult, index: Tensor, *inputs: Tensor
    ) -> List[Tensor]:
        named, copies = self._shared(stage, index), self._replicas.copies
        with self._gradients.adding(stage, index, over=copies) as totals:
            named.insert("totals", totals)
            load_code(self._config, loop.graph.graph)
            loop.graph.bind(named).call(index, *inputs)
        return []

    def _shared(self, stage: Stage, index: Tensor) -> NamedTensors:
        """What all the micro-batches of a phase have in common."""
        named = self._weights.gather(stage, index)
        named.update(NamedTensors(**stage.scalars_of(index)))
        return named
