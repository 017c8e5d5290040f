"""Gradient accumulation. A pass takes some micro-batches through the model, forwards and back.

It goes stage by stage, so a stage's weights are loaded once for all the micro-batches. Activations
and their gradients wait between stages in remote buffers. To *serialise* a graph is the addons'
word for looping it over the micro-batches.
"""

import functools
from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Tuple

import popxl
import popxl_addons as addons
from popxl import Tensor, TensorSpec, ops
from popxl_addons import GraphWithNamedArgs, NamedTensors
from popxl_addons.transforms.batch_serialisation import BatchSerialResult, RemoteHandle

from modelling import ModelConfig, plain_attention
from modelling.stages import Stage, StageGraph, run_stages
from podtune.programs.control import for_each, load_code, trace
from podtune.programs.micro_batches import MicroBatches
from podtune.programs.preference import Preference
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas

_SEED = TensorSpec((2,), popxl.uint32)


class _Phase(NamedTuple):
    """One stage's loops over the micro-batches."""

    stage: Stage
    seeded: bool
    forward: BatchSerialResult
    backward: Optional[BatchSerialResult]  # None if neither it nor an earlier stage learns


class _Output(NamedTuple):
    """Where a stage leaves its last repeat's output, and finds that output's gradient."""

    row: int
    gradient: RemoteHandle
    needs_gradient: bool


class Pass:
    def __init__(
        self,
        config: ModelConfig,
        stages: Sequence[Stage],
        weights: RemoteTensors,
        gradients: RemoteTensors,
        batches: MicroBatches,
        recompute: bool,
        preference: Optional[Preference] = None,
    ) -> None:
        """With `preference`, `loss` has the three sums of `Preference.weigh`."""
        self._config, self._replicas, self._head = config, Replicas(config), stages[-1]
        self._weights, self._gradients = weights, gradients
        self.seed = popxl.h2d_stream(_SEED.shape, _SEED.dtype, "seed")
        self.loss_weight = popxl.h2d_stream((), popxl.float32, "loss_weight")
        self.loss = popxl.d2h_stream(_sums_shape(preference), popxl.float32, "loss")
        self.traced = trace(stages, batches.specs, seed=_SEED if config.has_dropout else None)
        self._loops = _Loops(config, stages, self.traced, batches, recompute, preference)

    def branch(self) -> None:
        """Record a pass: it adds up gradients, weighted by `loss_weight`, and stores the loss."""
        seed = self._replicas.receive(self.seed)
        self._loops.receive.graph.call(0)
        for phase in self._loops.phases:
            (seed,) = for_each(phase.stage.repeat, functools.partial(self._forward, phase), seed)
        loss, zero = ops.init(self.loss.shape, popxl.float32), popxl.constant(0)
        weight = self._replicas.receive(self.loss_weight)
        self._add_gradients(self._head, self._loops.head, zero, weight, loss)
        ops.host_store(self.loss, self._replicas.sum_over_copies(loss))
        for stage, _, _, backward in reversed(self._loops.phases):
            if backward:
                layer = functools.partial(self._add_gradients, stage, backward)
                for_each(stage.repeat, layer, backwards=True)

    def _forward(self, phase: _Phase, index: Tensor, seed: Tensor) -> List[Tensor]:
        own_seed, seed = ops.split_random_seed(seed)
        seeds = [own_seed] if phase.seeded else []
        load_code(self._config, phase.forward.graph.graph)
        phase.forward.graph.bind(self._load_weights(phase.stage, index)).call(index, *seeds)
        return [seed]

    def _add_gradients(
        self, stage: Stage, loop: BatchSerialResult, index: Tensor, *inputs: Tensor
    ) -> List[Tensor]:
        named, copies = self._load_weights(stage, index), self._replicas.copies
        with self._gradients.adding(stage, index, over=copies) as totals:
            named.insert("totals", totals)
            load_code(self._config, loop.graph.graph)
            loop.graph.bind(named).call(index, *inputs)
        return []

    def _load_weights(self, stage: Stage, index: Tensor) -> NamedTensors:
        """Load the weights and scalars that all the micro-batches of a phase use."""
        named = self._weights.gather(stage, index)
        named.update(NamedTensors(**stage.scalars_of(index)))
        return named


class _Loops:
    """Builds a pass's loops: `receive` from the host, each stage's `phases`, and the `head`."""

    def __init__(
        self,
        config: ModelConfig,
        stages: Sequence[Stage],
        traced: Sequence[StageGraph],
        batches: MicroBatches,
        recompute: bool,
        preference: Optional[Preference],
    ) -> None:
        self._stages, self._traced, self._batches = stages, traced, batches
        self._recompute, self._preference, self._replicas = recompute, preference, Replicas(config)
        self._io_mode = "io" if popxl.gir()._pb_ir.getSessionOptions().numIOTiles else "compute"

        hidden = traced[0].graph.graph.outputs[0]
        # Unless they share out the tokens, all shards hold the same activations. On IPUs each
        # stores only a slice, which moves traffic from remote memory to the faster links. Fast
        # mode holds them once anyway.
        tp, execution = config.execution.tensor_parallel, config.execution
        is_sliced = not (execution.fused or execution.sequence_parallel or hidden.nelms % tp)
        self._shards = self._replicas.shards if is_sliced and tp > 1 else None
        rows = sum(stage.repeat for stage in stages[:-1])
        self._activations = addons.batch_serial_buffer(hidden, batches.steps, rows, self._shards)
        self.receive, fields = self._serialise_receiving()
        self.phases: List[_Phase] = []
        self.head = run_stages(stages, fields, self._serialise_stage)

    def _rows_from(self, row: int) -> RemoteHandle:
        return RemoteHandle(self._activations, row, self._shards)

    def _per_micro_batch_buffer(
        self, like: Tensor, shards: Optional[popxl.ReplicaGrouping] = None
    ) -> RemoteHandle:
        """Make a buffer with one tensor for each micro-batch, shared by a stage's repeats."""
        buffer = addons.batch_serial_buffer(like, self._batches.steps, 1, shards)
        return RemoteHandle(buffer, None, shards)

    def _serialise(
        self,
        graph: GraphWithNamedArgs,
        loads: Any,
        stores: Any,
        seed: Optional[Tensor] = None,
        rows: int = 1,
    ) -> BatchSerialResult:
        steps = self._batches.steps
        return addons.batch_serialise(graph, steps, loads, {}, stores, seed, rows, self._io_mode)

    def _serialise_receiving(self) -> Tuple[BatchSerialResult, Dict[str, RemoteHandle]]:
        batches = self._batches
        graph = popxl.gir().create_graph(
            lambda streamed: list(batches.fields(streamed).values()), batches.stream.spec
        )
        stores = {output: self._per_micro_batch_buffer(output) for output in graph.outputs}
        loop = self._serialise(GraphWithNamedArgs(graph), {graph.inputs[0]: batches.stream}, stores)
        return loop, dict(zip(batches.names, stores.values()))

    def _serialise_stage(self, number: int, source: Any, arguments: Dict[str, Any]) -> Any:
        """Build a stage's loops, from the tokens' handle or the `_Output` of the stage before."""
        stage, traced, memory = self._stages[number], self._traced[number], arguments["memory"]
        if stage is self._stages[-1]:
            return self._serialise_head(traced, source, arguments, memory)
        forward, row = traced.graph, sum(earlier.repeat for earlier in self._stages[:number])
        x, y = forward.graph.inputs[0], forward.graph.outputs[0]
        loads = {t: arguments[name] for name, (t,) in traced.inputs.items() if name in arguments}
        loads[x] = source if stage.embeds else self._rows_from(source.row)
        stores = {y: self._rows_from(row)}
        gradient = (
            self._per_micro_batch_buffer(y, self._shards) if stage.embeds else source.gradient
        )
        # Each input that is differentiated, and where its gradient goes.
        inputs = {} if stage.embeds else {x: gradient}
        incoming = [gradient]  # Where the gradient of each output comes from.
        learns = any(map(stage.trains, stage.layer.parameters()))
        learns = learns or (not stage.embeds and source.needs_gradient)
        if "memory" in traced.inputs:
            (t,) = traced.inputs["memory"]
            loads[t] = RemoteHandle(self._activations, lambda n: n * 0 + memory.row, self._shards)
            inputs[t] = memory.gradient
            # Every block adds to the memory's gradient. By passing the memory on, a block takes
            # the sum so far as the gradient of an output, which the SDK's loop knows to load.
            with forward.graph:
                popxl.graph_output(ops.identity(t))
            incoming.append(memory.gradient)

        backward = _accumulating_gradient(stage, forward, list(inputs)) if learns else None
        if backward and self._recompute:
            backward = addons.recompute_graph(backward)
        forward.args.update(NamedTensors(**{n: traced.inputs[n][0] for n in stage.scalars}))
        seed = traced.inputs["seed"][0] if "seed" in traced.inputs else None
        loops: Tuple[BatchSerialResult, Optional[BatchSerialResult]]
        if backward is None:
            loops = self._serialise(forward, loads, stores, seed, stage.repeat), None
        else:
            loads.update(zip(backward.graph.inputs, incoming))
            stores.update(zip(backward.graph.outputs, inputs.values()))
            loops = addons.batch_serialise_fwd_and_grad(
                forward,
                backward,
                forward.args,
                self._batches.steps,
                loads,
                {},
                stores,
                seed,
                stage.repeat,
                self._io_mode,
            )
        self.phases.append(_Phase(stage, seed is not None, *loops))
        return _Output(row + stage.repeat - 1, gradient, learns)

    def _serialise_head(
        self, traced: StageGraph, source: _Output, fields: Dict[str, Any], memory: Optional[_Output]
    ) -> BatchSerialResult:
        """Build one loop for both directions, so that no micro-batch's logits are ever stored."""
        forward, preference, streamed = traced.graph, self._preference, self._batches.reference
        backward = _accumulating_gradient(self._stages[-1], forward, forward.graph.inputs[:1])
        with popxl.gir().create_empty_graph("head") as graph:
            x, targets = (popxl.graph_input(**t.spec) for t in forward.graph.inputs[:2])
            loads = {x: self._rows_from(source.row), targets: fields["labels"]}
            if streamed:
                segments = popxl.graph_input(**targets.spec)
                reference = popxl.graph_input(**streamed.spec)
                loads.update({segments: fields["segments"], reference: streamed})
            weight = popxl.graph_input((), popxl.float32, "loss_weight")
            loss = popxl.graph_input(_sums_shape(preference), popxl.float32, "loss", by_ref=True)
            named = forward.args.map(lambda t: popxl.graph_input(**t.spec))
            named.update(backward.args.map(lambda t: popxl.graph_input(**t.spec, by_ref=True)))
            call = forward.bind(named).call_with_info(x, targets)
            losses, saved = call.outputs[0], backward.grad_graph_info.inputs_dict(call)
            if preference:
                reference = self._replicas.mark_replicated(reference)
                sums, slopes = preference.weigh(losses, segments, reference)
                weights = slopes * weight
            else:
                sums, weights = ops.sum(losses), ops.init(losses.shape, losses.dtype) + weight
            ops.add_(loss, sums)
            popxl.graph_output(backward.bind(named).call(weights, args=saved)[0])
            if memory:  # The backward pass starts here, and so does the memory's gradient.
                popxl.graph_output(ops.init(x.shape, x.dtype))
        stores = dict(zip(graph.outputs, [source.gradient, memory and memory.gradient]))
        return self._serialise(GraphWithNamedArgs(graph, named), loads, stores)


def _sums_shape(preference: Optional[Preference]) -> Tuple[int, ...]:
    return (3,) if preference else ()


def _accumulating_gradient(
    stage: Stage, forward: GraphWithNamedArgs, inputs: Sequence[Tensor]
) -> GraphWithNamedArgs:
    """Build a graph that returns the gradients of `inputs`, and adds the weights' to `totals`.

    Those are float32 sums. The addons' accumulators are means in the weights' precision, which
    would weigh micro-batches equally, however few tokens they supervise, and lose small terms.
    """
    weights = {name: t for name, t in forward.args.to_dict().items() if stage.trains(name)}
    pieces = plain_attention.recomputed_pieces(forward.graph)
    required = [*inputs, *weights.values()]
    backward = addons.autodiff(forward, forward.graph.outputs, required, pieces)
    if pieces:  # or the gradients of keys and values from every piece would be live at once
        popxl.transforms.decompose_sum(backward.graph)
    totals = {}
    with backward.graph:
        for name, gradient in zip(weights, backward.graph.outputs[len(inputs) :]):
            total = popxl.graph_input(gradient.shape, popxl.float32, "total", by_ref=True)
            ops.var_updates.accumulate_(total, gradient)
            totals[f"totals.{name}"] = total
    backward.args = NamedTensors.from_dict(totals)
    return backward
