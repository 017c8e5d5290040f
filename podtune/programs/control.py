"""Graph-building steps that the programs share: branches, loops and forward stages."""

from typing import Any, Callable, Dict, List, Mapping, Sequence

import popxl
from popxl import Tensor, ops

from modelling import ModelConfig
from modelling.stages import Stage, StageGraph, run_stages
from podtune.programs.remote import RemoteTensors
from podtune.programs.replicas import Replicas

_Branches = Sequence[Callable[[], None]]


class Switch:
    """Runs the branch whose number the host sends in `mode`, and sends that back in `receipt`.

    The SDK drops a conditional whose result nobody uses, whatever its branches do. The receipt
    keeps them all, and shows the host that one ran.
    """

    def __init__(self, replicas: Replicas, branches: _Branches) -> None:
        self.mode = popxl.h2d_stream((), popxl.int32, "mode")
        self.receipt = popxl.d2h_stream((), popxl.int32, "receipt")
        ops.host_store(self.receipt, _choose(replicas.receive(self.mode), branches, 0))


def _choose(mode: Tensor, branches: _Branches, number: int) -> Tensor:
    """Run branch `number` or a later one, and return the number of the one that ran."""

    def this() -> Tensor:
        branches[number]()
        return ops.init((), popxl.int32) + number

    if number == len(branches) - 1:
        return this()
    ir = popxl.gir()
    then = ir.create_graph(this)
    later = ir.create_graph(lambda mode: _choose(mode, branches, number + 1), mode)
    is_this = ops.equal(mode, popxl.constant(number))
    return ops.conditional(is_this, then, later, else_inputs=[mode])[0]


def load_code(config: ModelConfig, graph: popxl.Graph) -> None:
    """Fetch the code of a graph that is about to be called, if code waits in remote memory."""
    if config.execution.remote_code_load:
        ops.remote_code_load(graph, "executable")


def for_each(
    count: int, body: Callable[..., Sequence[Tensor]], *carried: Tensor, backwards: bool = False
) -> List[Tensor]:
    """Loop over `body(index, *carried)`, which returns the next round's carried tensors."""

    def one_round(index: Tensor, *values: Tensor) -> List[Tensor]:
        return [index + (-1 if backwards else 1), *body(index, *values)]

    start = popxl.constant(count - 1 if backwards else 0)
    graph = popxl.gir().create_graph(one_round, start, *carried)
    return list(ops.repeat(graph, count, start, *carried)[1:])


def trace(stages: Sequence[Stage], inputs: Mapping[str, Any], **shared: Any) -> List[StageGraph]:
    """Trace each stage's graph on the specs in `inputs` and `shared`."""
    traced = []

    def create_graph(number: int, x: popxl.TensorSpec, arguments: Dict[str, Any]) -> Any:
        stages[number].layer.skip_initialisation()
        traced.append(stages[number].create_graph(x, **arguments, **shared))
        return traced[-1].graph.graph.outputs[0].spec

    run_stages(stages, inputs, create_graph)
    return traced


def run_stage(
    stage: Stage,
    graph: StageGraph,
    weights: RemoteTensors,
    x: Tensor,
    arguments: Mapping[str, Any],
    cache: Sequence[popxl.RemoteBuffer] = (),
) -> Tensor:
    """Run each repeat of a stage forwards, loading its weights and its entry of `cache`."""
    buffers = cache if "cache" in graph.inputs else ()
    names = [name for name in graph.inputs if name not in ("cache", *stage.scalars)]

    def layer(index: Tensor, x: Tensor, *others: Tensor) -> List[Tensor]:
        cached = [ops.remote_load(buffer, index) for buffer in buffers]
        given = dict(zip(names, others), **stage.scalars_of(index))
        load_code(stage.layer.config, graph.graph.graph)
        x = graph.call(x, weights.gather(stage, index), cache=cached, **given)
        for buffer, written in zip(buffers, cached):
            ops.remote_store(buffer, index, written)
        return [x, *others]

    others = [arguments[name] for name in names]
    if stage.repeat == 1:
        return layer(popxl.constant(0), x, *others)[0]
    return for_each(stage.repeat, layer, x, *others)[0]
