"""The program that fills a pipeline, loops while every stage is busy, and drains it."""

from typing import Container, Dict, Iterable, List

import popxl
from popxl import ops
from popxl_addons._graph_surgery import copy_node, remove_ops, twin
from popxl_addons.transforms._pipeline_stages import Stages

from popxl_torch.engine.ir.graph import Alias, Node, Value


def replace_with_cycles(graph: popxl.Graph, stages: Stages, steps: int) -> None:
    """Replace the ops of one micro-batch with a call that runs `steps` of them."""
    aliases = {n.outputs[0]: n for n in graph._core.nodes if n.alias is not Alias.NONE}
    count, carried, outside = stages.count, stages.carried, stages.outside

    with graph.ir.create_empty_graph("pipeline_cycle") as body:
        full = _Cycles(body, stages, aliases, carried + outside)
        full.add(range(count))
        for t in full.tensors(carried):
            popxl.graph_output(t)

    with graph.ir.create_empty_graph("pipeline") as pipeline:
        ramps = _Cycles(pipeline, stages, aliases, outside)
        for stage in range(1, count):
            ramps.add(range(stage))
        results = ops.repeat(body, steps - count + 1, *ramps.tensors(carried + outside))
        ramps.resume(results)
        for stage in range(1, count):
            ramps.add(range(stage, count))

    for nodes in (body._core.nodes, pipeline._core.nodes):
        for index, node in enumerate(nodes):
            node.after = nodes[max(index - 1, 0) : index]
    remove_ops(graph, stages.turns, heir=pipeline)
    ops.call(pipeline, *map(popxl.Tensor._of, outside))


class _Cycles:
    """Writes cycles into a graph, keeping track of each tensor's newest value."""

    def __init__(
        self, graph: popxl.Graph, stages: Stages, aliases: Dict[Value, Node], inputs: List[Value]
    ) -> None:
        self._graph, self._stages, self._aliases = graph._core, stages, aliases
        self._newest = {value: twin(value, self._graph) for value in inputs}
        self._graph.inputs = list(self._newest.values())
        self._graph.by_ref = {self._newest[v] for v in stages.outside if v in stages.written}

    def add(self, active: Container[int]) -> None:
        for node in self._stages.cycle(active):
            self._copy(node)

    def resume(self, carried: Iterable[popxl.Tensor]) -> None:
        """Continue from the loop's results."""
        self._newest = {value: self._newest[value] for value in self._stages.outside}
        self._newest.update(zip(self._stages.carried, (t._value for t in carried)))

    def tensors(self, values: Iterable[Value]) -> List[popxl.Tensor]:
        return [popxl.Tensor._of(self._read(value)) for value in values]

    def _copy(self, node: Node) -> None:
        inputs = list(map(self._read, node.inputs))
        self._newest.update({value: twin(value, self._graph) for value in node.outputs})
        copy_node(node, self._graph, inputs, [self._newest[value] for value in node.outputs])

    def _read(self, value: Value) -> Value:
        if value in self._newest:
            return self._newest[value]
        # Only storage passes between graphs, since two names for it would come apart.
        alias = self._aliases.get(value)
        if alias and alias.alias is Alias.WRITE:
            return self._read(alias.inputs[0])
        if alias:
            self._copy(alias)
        elif value.data is not None:
            self._newest[value] = twin(value, self._graph)
        else:  # its stage has not run yet
            spec = popxl.Tensor._of(value).spec
            self._newest[value] = ops.init(**spec, init_type="undef")._value
        return self._newest[value]
