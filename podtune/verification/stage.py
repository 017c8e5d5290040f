"""One stage of our model as a program of its own, forwards and backwards, in plain PopXL."""

import functools
import math
from dataclasses import replace
from typing import Any, Dict, Iterator, Mapping, NamedTuple, Optional, Sequence, Tuple

import numpy as np
import popxl
import popxl_addons as addons
import torch
from popxl import Tensor, TensorSpec, ops
from popxl.streams import DeviceToHostStream, HostToDeviceStream
from popxl.tensor import Variable

from modelling import ModelConfig
from modelling.families.family import Stored
from modelling.stages import SOURCE, TOKEN_FIELDS, Stage
from podtune.device import Device, ShardReader
from podtune.model_files.weights import Reader
from podtune.programs.replicas import Replicas
from podtune.verification.sample import Sample


class Outcome(NamedTuple):
    """In float32, with one entry for each replica of this process: all must be right."""

    output: torch.Tensor
    input_gradient: Optional[torch.Tensor] = None  # ids have none
    logits: Optional[torch.Tensor] = None  # only from the head, whose output is losses
    memory_gradient: Optional[torch.Tensor] = None  # only from a block with cross-attention


class StageProgram:
    """A context manager, which holds the weights of one repeat of the stage at a time."""

    def __init__(
        self, stage: Stage, config: ModelConfig, device: Device, x: TensorSpec, sample: Sample
    ) -> None:
        self._config, self._device, self._tied = config, device, stage.tied
        self._stage = replace(stage, tied={}, shared=())  # Here it copies what it would borrow.
        self._stage.layer.skip_initialisation()
        self._replicas, self._repeat, self._scale = Replicas(config), 0, 1.0
        self._inputs: Dict[str, HostToDeviceStream] = {}
        self._outputs: Dict[str, DeviceToHostStream] = {}
        ir = device.new_ir(self._replicas.count)
        with ir.main_graph, popxl.in_sequence():
            self._build(self._receive("x", x), sample)
        self._session = device.compile(ir)

    def __enter__(self) -> "StageProgram":
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._session.is_attached:
            self._session.__exit__(*exception)

    def load(self, repeat: int, read: Reader) -> None:
        def readers() -> Iterator[Tuple[Variable, ShardReader]]:
            for name, parameter in self._stage.parameters().items():
                stored = self._stored(name)
                whole = stored.assemble([read(piece) for piece in stored.names])
                for weights in self._weights:
                    yield weights[name], functools.partial(parameter.shard, whole)

        self._repeat = repeat
        self._device.write(self._session, readers())

    def run(
        self, x: torch.Tensor, output_gradient: torch.Tensor, memory: Optional[torch.Tensor]
    ) -> Outcome:
        """`memory` is an encoder's output."""
        # As in training, a power of two lifts small gradients into the range of float16.
        self._scale = 2.0 ** -math.frexp(float(output_gradient.abs().max()))[1]
        given = {"x": x, "repeat": self._repeat, "gradient": output_gradient * self._scale}
        given["memory"] = memory
        count, arrays = self._session.ir.instance_replication_factor, {}
        for name, stream in self._inputs.items():
            data = np.asarray(given[name]).astype(stream.dtype.as_numpy()).reshape(stream.shape)
            arrays[stream] = np.stack([data] * count) if count > 1 else data
        if not self._session.is_attached:  # Only now, so that the first weights go up once.
            self._session.__enter__()
        outputs = self._session.run(arrays)
        found = {
            name: torch.from_numpy(outputs[stream]).reshape(count, *stream.shape)
            for name, stream in self._outputs.items()
        }
        for name in found.keys() & {"input_gradient", "memory_gradient"}:
            found[name] /= self._scale
        return Outcome(**found)

    def weight_gradients(self) -> Iterator[Tuple[Sequence[str], torch.Tensor]]:
        """Those of the last run, by their names in a file. Each is a stack of its copies.

        The biases of queries, keys and values stay joined, since that of the keys changes no
        attention: its gradient is nothing but rounding.
        """
        for name, gradient in self._gradients.items():
            parameter, stored = self._stage.parameters()[name], self._stored(name)
            shards = self._device.read(self._session, gradient)
            tp = self._replicas.tp
            models = (shards[first : first + tp] for first in range(0, len(shards), tp))
            wholes = list(map(parameter.join, models)) if parameter.split else shards
            copies = [stored.take_apart(whole) for whole in wholes]
            is_bias = len(parameter.shape) == 1
            for keys in [stored.names] if is_bias else [(key,) for key in stored.names]:
                stack = torch.stack([joined(copy, keys) for copy in copies])
                yield keys, stack.to("cpu", torch.float32).div_(self._scale)

    def _stored(self, name: str) -> Stored:
        whole_name = self._tied.get(name, f"{self._stage.names[self._repeat]}.{name}")
        return self._config.family.stored(whole_name)

    def _build(self, x: Tensor, sample: Sample) -> None:
        stage, batch = self._stage, sample.packed._asdict()
        fields: Dict[str, Tensor] = {
            name: popxl.constant(batch[SOURCE * stage.encodes + name]) for name in TOKEN_FIELDS
        }
        fields["labels"] = popxl.constant(batch["labels"])
        if stage.layer.config.encoder and stage.takes("memory"):
            fields["memory"] = self._receive("memory", x.spec)
            fields["source_segments"] = popxl.constant(batch["source_segments"])
        traced = stage.create_graph(x, **fields)
        forward, self._weights = traced.graph, [traced.factories.init("weights")]
        names, weights = forward.args.unpack()
        inputs = {"input_gradient": forward.graph.inputs[0]} if x.dtype.is_floating_point else {}
        if "memory" in traced.inputs:
            inputs["memory_gradient"] = traced.inputs["memory"][0]
        required = [*weights, *inputs.values()]
        backward = addons.autodiff(forward, forward.graph.outputs[:1], required)

        fields.update(stage.scalars_of(self._receive("repeat", TensorSpec((), popxl.int32))))
        arguments = {inner: fields[name] for name, (inner,) in traced.inputs.items()}
        call = forward.bind(self._weights[0]).call_with_info(x, args=arguments)
        self.output_spec = call.outputs[0].spec
        self._send("output", call.outputs[0])
        gradients = backward.call(
            self._receive("gradient", self.output_spec),
            args=backward.grad_graph_info.inputs_dict(call),
        )
        self._gradients = {
            n: _store_in_variable(t) for n, t in zip(names, gradients) if stage.trains(n)
        }
        for name, gradient in zip(inputs, gradients[len(names) :]):
            self._send(name, gradient)
        if stage.takes("labels"):
            scored = ops.gather(x, popxl.constant(sample.scored.flatten()))
            scoring = stage.create_graph(scored)  # It may hold its weights in another type.
            self._weights.append(scoring.factories.init("scoring"))
            self._send("logits", scoring.call(scored, self._weights[1]))

    def _receive(self, name: str, spec: TensorSpec) -> Tensor:
        on_host = popxl.float32 if spec.dtype.is_floating_point else spec.dtype
        self._inputs[name] = popxl.h2d_stream(spec.shape, on_host, name)
        return ops.cast(self._replicas.receive(self._inputs[name]), spec.dtype)

    def _send(self, name: str, t: Tensor) -> None:
        self._outputs[name] = popxl.d2h_stream(t.shape, popxl.float32, name)
        ops.host_store(self._outputs[name], ops.cast(t, popxl.float32))


def joined(tensors: Mapping[str, torch.Tensor], names: Sequence[str]) -> torch.Tensor:
    return torch.cat([tensors[name] for name in names]) if names[1:] else tensors[names[0]]


def _store_in_variable(t: Tensor) -> Variable:
    """Each replica's own value, in a variable: on an IPU it might be too large for a stream."""
    apart = popxl.gir().replica_grouping(group_size=1)
    shape = (apart.num_groups,) * (apart.num_groups > 1) + t.shape
    zeros = np.broadcast_to(np.zeros((), t.dtype.as_numpy()), shape)
    variable = popxl.variable(zeros, t.dtype, "gradient", replica_grouping=apart)
    ops.var_updates.copy_var_update_(variable, t)
    return variable
