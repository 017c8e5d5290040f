"""Gradient graphs, with or without accumulation."""

from typing import Iterable, Optional, Tuple, Union

import popxl
from popxl import ops
from popxl_addons._initialisers import filled
from popxl_addons.dot_tree import sanitise
from popxl_addons.graph import CalledGradInfo, GraphWithNamedArgs
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, add_variable_input

_COUNTER = "mean_accum_counter"


def autodiff(
    graph: Union[GraphWithNamedArgs, popxl.Graph],
    grads_provided: Optional[Iterable[popxl.Tensor]] = None,
    grads_required: Optional[Iterable[popxl.Tensor]] = None,
    called_graphs_grad_info: Optional[CalledGradInfo] = None,
) -> GraphWithNamedArgs:
    """The gradient graph, by default from all outputs to all inputs.

    The forward graph gains the activations that it needs as further outputs.
    """
    forward = graph if isinstance(graph, GraphWithNamedArgs) else GraphWithNamedArgs(graph)
    return forward.autodiff(grads_provided, grads_required, called_graphs_grad_info, force=True)


def autodiff_with_accumulation(
    graph: GraphWithNamedArgs,
    tensors_to_accumulate_grads: Iterable[popxl.Tensor],
    grads_provided: Optional[Iterable[popxl.Tensor]] = None,
    grads_required: Optional[Iterable[popxl.Tensor]] = None,
    called_graphs_grad_info: Optional[CalledGradInfo] = None,
    replica_groupings: Optional[NamedReplicaGrouping] = None,
) -> Tuple[NamedVariableFactories, GraphWithNamedArgs]:
    """A gradient graph that returns `grads_required` and keeps a running mean of the others.

    The means are by-reference inputs under `accum`. Zeroing `mean_accum_counter` restarts them.
    """
    accumulated = list(tensors_to_accumulate_grads)
    returned = [] if grads_required is None else list(grads_required)
    gradient = autodiff(graph, grads_provided, returned + accumulated, called_graphs_grad_info)
    keys = {t: key for key, t in graph.args.to_dict().items()}
    groupings = {} if replica_groupings is None else replica_groupings.to_dict()

    # Several outputs can be one tensor, so remove them all and then restore the leading ones.
    grads = gradient.graph.outputs
    for grad in grads:
        gradient.graph._remove_output(grad)

    inputs, factories = {}, {}
    with gradient.graph, popxl.in_sequence():
        for grad in grads[: len(returned)]:
            popxl.graph_output(grad)
        inputs[_COUNTER], factories[_COUNTER] = add_variable_input(
            _COUNTER, filled((), 0), popxl.float32, by_ref=True
        )
        for t, grad in zip(accumulated, grads[len(returned) :]):
            key = keys.get(t) or sanitise(t.name)
            name = f"accum.{key}"
            if name in inputs:
                raise ValueError(f"Two accumulated tensors have the key {key!r}.")
            inputs[name], factories[name] = add_variable_input(
                name, filled(t.shape, 0), t.dtype, by_ref=True, replica_grouping=groupings.get(key)
            )
            ops.var_updates.accumulate_mean_(inputs[name], grad, inputs[_COUNTER])
        ops.add_(inputs[_COUNTER], popxl.constant(1, popxl.float32))

    gradient.args = NamedTensors.from_dict(inputs)
    return NamedVariableFactories.from_dict(factories), gradient
