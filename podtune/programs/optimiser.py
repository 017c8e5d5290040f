"""The optimiser's branches: measure the gradient's norm, and apply or discard the gradient."""

import functools
from dataclasses import dataclass
from typing import List, Sequence

import popxl
from popxl import Tensor, ops
from popxl_addons import NamedTensors

from modelling import ModelConfig, kernels
from modelling.stages import Stage
from podtune.device import Device
from podtune.programs.control import for_each
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas

MOMENTS = ("first_moments", "second_moments")


@dataclass(frozen=True)
class AdamW:
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0  # of matrices only, never of biases and norms
    max_grad_norm: float = 1.0  # 0: no clipping


class Optimiser:
    def __init__(
        self, config: ModelConfig, stages: Sequence[Stage], settings: AdamW, device: Device
    ) -> None:
        self._config, self._settings = config, settings
        owners = (owner for stage in stages for owner in stage.owners())
        self._stages = [stage for stage in owners if any(map(stage.trains, stage.parameters()))]
        self._replicas = Replicas(config)
        # Copies of a weight that are rounded at random would drift apart, so then none are kept.
        self._copies_drift = device.rounds_stochastically
        self._in_host_memory = device.name == "cpu" and device.offload != "disk"
        remote = functools.partial(
            RemoteTensors, sliced=self._replicas.dp > 1 or self._copies_drift
        )
        self.weights = remote("weights", frozen_too=True)
        has_masters = device.keeps_master_weights
        self.masters = remote("masters", popxl.float32) if has_masters else self.weights
        # Nothing reads these from the host, but variables get huge pages there.
        self.gradients = remote("gradients", popxl.float32, on_host=self._in_host_memory)
        self.moments = {kind: remote(kind, popxl.float32) for kind in MOMENTS}
        self._state = [self.masters, self.gradients, *self.moments.values()]
        #: The learning rate, the update's number from 1, and what to divide the gradients by.
        self.scalars = popxl.h2d_stream((3,), popxl.float32, "optimiser_scalars")
        self.squared_norm = popxl.d2h_stream((), popxl.float32, "squared_norm")

    @property
    def tensors(self) -> List[RemoteTensors]:
        return list(dict.fromkeys([self.weights, *self._state]))

    def measure(self) -> None:
        """Send the host the squared norm, with each element counted once however many hold it."""
        total = ops.init((), popxl.float32)
        for stage in self._stages:
            (total,) = for_each(stage.repeat, functools.partial(self._add_squares, stage), total)
        if self._replicas.count > 1:
            total = ops.collectives.replicated_all_reduce(total)
        ops.host_store(self.squared_norm, total)

    def update(self) -> None:
        scalars = self._replicas.receive(self.scalars)
        for stage in self._stages:
            for_each(stage.repeat, functools.partial(self._update, stage), scalars)

    def discard(self) -> None:
        for stage in self._stages:
            for_each(stage.repeat, functools.partial(self._discard, stage))

    def _add_squares(self, stage: Stage, index: Tensor, total: Tensor) -> List[Tensor]:
        for name, gradient in self.gradients.load(stage, index).to_dict().items():
            total = total + ops.lamb_square(gradient) / self.gradients.copies(stage, name)
        return [total]

    def _update(self, stage: Stage, index: Tensor, scalars: Tensor) -> List[Tensor]:
        settings = self._settings
        state = [tensors.load(stage, index) for tensors in self._state]
        parameters = stage.parameters()
        for name in filter(stage.trains, parameters):
            kernels.adamw(
                [loaded[name] for loaded in state],
                rate=scalars[0],
                number=scalars[1],
                divisor=scalars[2],
                betas=(settings.beta1, settings.beta2),
                eps=settings.eps,
                decay=settings.weight_decay if len(parameters[name].shape) > 1 else 0.0,
                fused=self._config.execution.fused,
            )
        if self._copies_drift:  # Some sizes cannot be sliced.
            state[0] = self.masters.from_first_copy(stage, state[0])
        if self.masters is not self.weights:
            self.weights.store(stage, index, self._rounded(stage, index, state[0]))
        for tensors, loaded in zip(self._state, state):
            tensors.store(stage, index, loaded)
        return [scalars]

    def _rounded(self, stage: Stage, index: Tensor, masters: NamedTensors) -> NamedTensors:
        if not self._in_host_memory:
            return masters.map(lambda master: ops.cast(master, self._config.dtype))
        # Loading the old weights costs nothing here, and new ones would cost page faults.
        weights = self.weights.load(stage, index)
        for name, weight in weights.to_dict().items():
            ops.var_updates.copy_var_update_(weight, masters[name])
        return weights

    def _discard(self, stage: Stage, index: Tensor) -> List[Tensor]:
        gradients = self.gradients.load(stage, index)
        zeros = gradients.map(ops.var_updates.accumulator_zero_)
        self.gradients.store(stage, index, zeros)
        return []
