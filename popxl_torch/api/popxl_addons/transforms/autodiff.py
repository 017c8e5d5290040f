"""Gradient graphs, with or without accumulation."""

from typing import Iterable, Optional, Tuple, Union

import popxl
from popxl import ops
from popxl.transforms.autodiff import ExpectedConnection, GradGraphInfo
from popxl_addons._accumulation import COUNTER
from popxl_addons._initialisers import filled
from popxl_addons.dot_tree import sanitise
from popxl_addons.graph import CalledGradInfo, GraphWithNamedArgs
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, _group_counts, add_variable_input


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
    return forward._differentiate(grads_provided, grads_required, called_graphs_grad_info)


def autodiff_with_accumulation(
    graph: Union[GraphWithNamedArgs, popxl.Graph],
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
    named = graph.args.to_dict() if isinstance(graph, GraphWithNamedArgs) else {}
    keys = {t: key for key, t in named.items()}
    groupings = {} if replica_groupings is None else replica_groupings.to_dict()

    # Several outputs can be one tensor, so remove them all and then restore the leading ones.
    grads = gradient.graph.outputs
    for grad in grads:
        gradient.graph._remove_output(grad)

    inputs, factories = {}, {}
    with gradient.graph, popxl.in_sequence():
        for grad in grads[: len(returned)]:
            popxl.graph_output(grad)
        inputs[COUNTER], factories[COUNTER] = add_variable_input(
            COUNTER, filled((), 0), popxl.float32, by_ref=True
        )
        for t, grad in zip(accumulated, grads[len(returned) :]):
            key = keys.get(t) or sanitise(t.name)
            name = f"accum.{key}"
            if name in inputs:
                raise ValueError(f"Two accumulated tensors have the key {key!r}.")
            inputs[name], factories[name] = add_variable_input(
                name, filled(t.shape, 0), t.dtype, by_ref=True, replica_grouping=groupings.get(key)
            )
            if _group_counts.get(t, 1) > factories[name].replica_grouping.num_groups:
                factories[name]._caveat = (
                    f"The weight {key} differs between replicas, but its accumulator's grouping "
                    "says that they agree, so the host would see only one shard. Pass "
                    "replica_groupings=factories.replica_groupings to autodiff_with_accumulation."
                )
            ops.var_updates.accumulate_mean_(inputs[name], grad, inputs[COUNTER])
        ops.add_(inputs[COUNTER], popxl.constant(1, popxl.float32))

    gradient.args = NamedTensors.from_dict(inputs)
    return NamedVariableFactories.from_dict(factories), gradient


def remap_grad_info(
    grad_info: GradGraphInfo, forward_graph: popxl.Graph, backward_graph: popxl.Graph
) -> GradGraphInfo:
    """The same connections between copies of both graphs, matched by position."""
    old = grad_info.forward_graph
    twins = {
        **dict(zip(old.outputs, forward_graph.outputs)),
        **dict(zip(old.inputs, forward_graph.inputs)),
    }
    if len(old.inputs + old.outputs) != len(forward_graph.inputs + forward_graph.outputs):
        raise ValueError(
            f"{forward_graph.name} lacks the inputs and outputs of {old.name}. "
            "Copy a forward graph after differentiating it."
        )
    inputs, outputs = (
        [ExpectedConnection(c.connection_type, twins[c.fwd_tensor]) for c in connections]
        for connections in (grad_info.expected_inputs, grad_info.expected_outputs)
    )
    return GradGraphInfo(backward_graph, forward_graph, inputs, outputs)
