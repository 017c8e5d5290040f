"""Stages run forwards only, each with weights that it loads, as scoring and generation do."""

from typing import Any, Dict, List, Mapping, Sequence

import popxl
from popxl import Tensor, ops

from modelling.stages import Stage, StageGraph, through

from .control import for_each, load_code
from .remote import RemoteTensors


def trace(stages: Sequence[Stage], inputs: Mapping[str, Any], **shared: Any) -> List[StageGraph]:
    """Each stage's graph. `inputs` holds specs, and every stage is offered `shared` too."""
    traced = []

    def create_graph(number: int, x: popxl.TensorSpec, arguments: Dict[str, Any]) -> Any:
        stages[number].layer.skip_initialisation()
        traced.append(stages[number].create_graph(x, **arguments, **shared))
        return traced[-1].graph.graph.outputs[0].spec

    through(stages, inputs, create_graph)
    return traced


def run_stage(
    stage: Stage,
    graph: StageGraph,
    weights: RemoteTensors,
    x: Tensor,
    arguments: Mapping[str, Any],
    cache: Sequence[popxl.RemoteBuffer] = (),
) -> Tensor:
    """All its repeats. The buffers of `cache` have an entry for each."""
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
