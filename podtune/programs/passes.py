"""A pass: some micro-batches forwards and backwards, one stage at a time, adding up gradients.

A stage's weights are loaded once for all the micro-batches of a pass. Activations and their
gradients go from stage to stage through remote buffers.
"""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import popxl
import popxl_addons as addons
from popxl import Tensor, TensorSpec, ops
from popxl_addons import GraphWithNamedArgs, NamedTensors
from popxl_addons.transforms.batch_serialisation import BatchSerialResult, RemoteHandle

from modelling import ModelConfig, kernels
from modelling.stages import Stage, StageGraph

from .control import for_each
from .remote import RemoteTensors
from .replicas import Replicas

#: The parts of a micro-batch, in the order in which the host stacks them.
FIELDS = ("tokens", "labels", "positions", "segments")
_SEED = TensorSpec((2,), popxl.uint32)


class _Phase(NamedTuple):
    stage: Stage
    forward: BatchSerialResult
    backward: BatchSerialResult
    traced: StageGraph


class Pass:
    def __init__(
        self,
        config: ModelConfig,
        stages: Sequence[Stage],
        weights: RemoteTensors,
        gradients: RemoteTensors,
        extent: Tuple[int, int, int],
        recompute: bool,
    ) -> None:
        """`extent` is the micro-batches of a pass, their rows, and the tokens of a row."""
        self._replicas = Replicas(config)
        self._io_mode = "io" if popxl.gir()._pb_ir.getSessionOptions().numIOTiles else "compute"
        self._weights, self._gradients, self._recompute = weights, gradients, recompute
        self._steps, field = extent[0], TensorSpec(extent[1:], popxl.int32)
        self.batches = popxl.h2d_stream((len(FIELDS), *field.shape), popxl.int32, "batches")
        self.seed = popxl.h2d_stream(_SEED.shape, _SEED.dtype, "seed")
        self.loss_weight = popxl.h2d_stream((), popxl.float32, "loss_weight")
        self.loss = popxl.d2h_stream((), popxl.float32, "loss")

        seeded = any(vars(config.dropout).values())
        offered = dict.fromkeys(FIELDS[1:], field)
        x, self.traced = field, []
        for stage in stages:
            self.traced.append(stage.create_graph(x, seed=_SEED if seeded else None, **offered))
            x = self.traced[-1].graph.graph.outputs[0].spec

        hidden = self.traced[0].graph.graph.outputs[0]
        rows = sum(stage.repeat for stage in stages[:-1])
        # All shards hold the same activations. On IPUs each stores only a slice, which moves
        # traffic from remote memory to the faster links. Fast mode holds them once anyway.
        is_sliced = not config.execution.fused and hidden.nelms % self._replicas.tp == 0
        shards = self._replicas.shards if is_sliced and self._replicas.tp > 1 else None
        activations = addons.batch_serial_buffer(hidden, self._steps, rows, shards)
        self._activations = lambda row: RemoteHandle(activations, row, shards)
        self._hidden_gradient = self._one_row(hidden, shards)
        self._receive, self._fields = self._serialise_receiving()
        self._phases, row = [], -1
        for stage, traced in zip(stages[:-1], self.traced):
            self._phases.append(self._serialise_stage(stage, traced, row))
            row += stage.repeat
        self._head, self._head_loop = stages[-1], self._serialise_head(self.traced[-1], row)

    def run(self) -> None:
        """Sends the host the sum of the tokens' losses. Each counts `loss_weight` in gradients."""
        seed = self._replicas.receive(self.seed)
        self._receive.graph.call(0)
        for phase in self._phases:
            (seed,) = for_each(phase.stage.repeat, functools.partial(self._forward, phase), seed)
        loss, zero = ops.init((), popxl.float32), popxl.constant(0)
        weight = self._replicas.receive(self.loss_weight)
        self._add_gradients(self._head, self._head_loop, zero, weight, loss)
        ops.host_store(self.loss, self._replicas.sum_over_copies(loss))
        for phase in reversed(self._phases):
            for_each(phase.stage.repeat, functools.partial(self._backward, phase), backwards=True)

    def _forward(self, phase: _Phase, index: Tensor, seed: Tensor) -> List[Tensor]:
        own_seed, seed = ops.split_random_seed(seed)
        seeds = [own_seed] if "seed" in phase.traced.inputs else []
        phase.forward.graph.bind(self._shared(phase.stage, index)).call(index, *seeds)
        return [seed]

    def _backward(self, phase: _Phase, index: Tensor) -> List[Tensor]:
        self._add_gradients(phase.stage, phase.backward, index)
        return []

    def _add_gradients(
        self, stage: Stage, loop: BatchSerialResult, index: Tensor, *inputs: Tensor
    ) -> None:
        gradients, alone = self._gradients, self._replicas.dp == 1
        named = self._shared(stage, index)
        # A single model adds straight into the stored totals. Copies first sum theirs.
        totals = gradients.load(stage, index, tied=True) if alone else gradients.zeros(stage)
        named.insert("totals", totals)
        loop.graph.bind(named).call(index, *inputs)
        if alone:
            gradients.store(stage, index, totals, tied=True)
        else:
            gradients.add_sum(stage, index, totals, over=self._replicas.copies)

    def _shared(self, stage: Stage, index: Tensor) -> NamedTensors:
        """What all the micro-batches of a phase have in common."""
        named = self._weights.gather(stage, index)
        named.update(NamedTensors(**stage.scalars_of(index)))
        return named

    def _one_row(
        self, like: Tensor, shards: Optional[popxl.ReplicaGrouping] = None
    ) -> RemoteHandle:
        """A place for one tensor of each micro-batch, whichever layer asks."""
        return RemoteHandle(addons.batch_serial_buffer(like, self._steps, 1, shards), None, shards)

    def _serialise(self, graph: GraphWithNamedArgs, loads: Any, stores: Any) -> BatchSerialResult:
        return addons.batch_serialise(graph, self._steps, loads, {}, stores, io_mode=self._io_mode)

    def _serialise_receiving(self) -> Tuple[BatchSerialResult, Dict[str, RemoteHandle]]:
        def receive(batch: Tensor) -> List[Tensor]:
            parts = ops.split(self._replicas.agreed(batch), len(FIELDS))
            return [part.reshape(batch.shape[1:]) for part in parts]

        graph = popxl.gir().create_graph(receive, self.batches.spec)
        stores = {output: self._one_row(output) for output in graph.outputs}
        loop = self._serialise(GraphWithNamedArgs(graph), {graph.inputs[0]: self.batches}, stores)
        return loop, dict(zip(FIELDS, stores.values()))

    def _serialise_stage(self, stage: Stage, traced: StageGraph, row: int) -> _Phase:
        """The stage reads `row` of the activations, or the tokens if that is -1."""
        forward = traced.graph
        x, y = forward.graph.inputs[0], forward.graph.outputs[0]
        backward = _accumulating_gradient(forward, of_input=row >= 0)
        if self._recompute:
            backward = addons.recompute_graph(backward)
        forward.args.update(
            NamedTensors(**{name: traced.inputs[name][0] for name in stage.scalars})
        )

        loads = {t: self._fields[name] for name in FIELDS for t in traced.inputs.get(name, ())}
        loads[x] = self._activations(row) if row >= 0 else self._fields["tokens"]
        loads[backward.graph.inputs[0]] = self._hidden_gradient
        stores = {y: self._activations(row + 1)}
        if row >= 0:
            stores[backward.graph.outputs[0]] = self._hidden_gradient
        seed: Optional[Tensor] = traced.inputs["seed"][0] if "seed" in traced.inputs else None
        loops = addons.batch_serialise_fwd_and_grad(
            forward,
            backward,
            forward.args,
            self._steps,
            loads,
            {},
            stores,
            seed,
            stage.repeat,
            self._io_mode,
        )
        return _Phase(stage, *loops, traced)

    def _serialise_head(self, traced: StageGraph, row: int) -> BatchSerialResult:
        """Forwards and backwards together, so that no micro-batch's logits are ever stored."""
        forward = traced.graph
        backward = _accumulating_gradient(forward, of_input=True)
        with popxl.gir().create_empty_graph("head") as graph:
            x, labels = (popxl.graph_input(**t.spec) for t in forward.graph.inputs[:2])
            weight = popxl.graph_input((), popxl.float32, "loss_weight")
            loss = popxl.graph_input((), popxl.float32, "loss", by_ref=True)
            named = forward.args.map(lambda t: popxl.graph_input(**t.spec))
            named.update(backward.args.map(lambda t: popxl.graph_input(**t.spec, by_ref=True)))
            call = forward.bind(named).call_with_info(x, labels)
            losses, saved = call.outputs[0], backward.grad_graph_info.inputs_dict(call)
            ops.add_(loss, ops.sum(losses))
            weights = ops.init(losses.shape, losses.dtype) + weight
            popxl.graph_output(backward.bind(named).call(weights, args=saved)[0])
        loads = {x: self._activations(row), labels: self._fields["labels"]}
        stores = {graph.outputs[0]: self._hidden_gradient}
        return self._serialise(GraphWithNamedArgs(graph, named), loads, stores)


def _accumulating_gradient(forward: GraphWithNamedArgs, of_input: bool) -> GraphWithNamedArgs:
    """A gradient graph that adds the weights' gradients to float32 inputs named `totals`.

    The addons' own accumulators are running means in the weights' precision: they would weigh
    micro-batches equally, however few tokens they supervise, and lose small terms.
    """
    names, weights = forward.args.unpack()
    required = [forward.graph.inputs[0]] * of_input + list(weights)
    pieces = kernels.recomputed_attention_pieces(forward.graph)
    backward = addons.autodiff(forward, forward.graph.outputs[:1], required, pieces)
    if pieces:  # or the gradients of keys and values from every piece would be live at once
        popxl.transforms.decompose_sum(backward.graph)
    with backward.graph:
        gradients = backward.graph.outputs[of_input:]
        totals = [
            popxl.graph_input(g.shape, popxl.float32, "total", by_ref=True) for g in gradients
        ]
        for total, gradient in zip(totals, gradients):
            ops.var_updates.accumulate_(total, gradient)
    backward.args = NamedTensors(totals=NamedTensors.pack(names, totals))
    return backward
