"""Trading a second forward pass for the memory of saved activations."""

from typing import Dict, Iterable, List, Tuple

import popxl
from popxl import ops
from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs, _forward_inputs, _input_like
from popxl_addons.utils import suffix_graph_name

_Inputs = Dict[popxl.Tensor, popxl.Tensor]


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """A gradient graph that reruns the forward graph, and so needs only that graph's inputs.

    Its inputs are the incoming gradients and forward inputs that the old graph took, the other
    forward inputs, and then the old graph's extra inputs, such as accumulators.
    """
    info = grad_graph.grad_graph_info
    forward, old = info.forward_graph, grad_graph.graph
    graph = old.ir.create_empty_graph(suffix_graph_name(old.name, "recompute"))

    with graph, popxl.in_sequence():
        forward_args, old_args, expected = add_recompute_inputs(info)
        old_args.update(_forward_inputs(old, _by_name(old.inputs[len(info.expected_inputs) :])))

        rerun = ops.call_with_info(forward, inputs_dict=forward_args)
        for t in ops.call(old, inputs_dict={**info.inputs_dict(rerun), **old_args}):
            popxl.graph_output(t)

    new_info = GradGraphInfo(graph, forward, tuple(expected), info.expected_outputs)
    return GraphWithNamedArgs.from_grad_graph(new_info, grad_graph.args.remap(old_args))


def add_recompute_inputs(
    grad_info: GradGraphInfo,
) -> Tuple[_Inputs, _Inputs, List[ExpectedConnection]]:
    """Give the current graph the incoming gradients and all forward inputs.

    Returns them by input of the forward graph, by input of the gradient graph, and as connections.
    """
    forward = grad_info.forward_graph
    forward_args, grad_args, expected = {}, {}, []
    for t, connection in zip(grad_info.graph.inputs, grad_info.expected_inputs):
        is_value = connection.connection_type == ExpectedConnectionType.Fwd
        if is_value and connection.fwd_tensor not in forward.inputs:
            continue
        expected.append(connection)
        grad_args[t] = _input_like(t)
        if is_value:
            forward_args[connection.fwd_tensor] = grad_args[t]
    for t in _by_name(t for t in forward.inputs if t not in forward_args):
        expected.append(ExpectedConnection(ExpectedConnectionType.Fwd, t))
        forward_args[t] = _input_like(t)
    return forward_args, grad_args, expected


def _by_name(tensors: Iterable[popxl.Tensor]) -> List[popxl.Tensor]:
    return sorted(tensors, key=lambda t: t.name)
