"""Trading a second forward pass for the memory of saved activations."""

from typing import Iterable, List

import popxl
from popxl import ops
from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs, _forward_inputs, _input_like


def recompute_graph(grad_graph: GraphWithNamedArgs) -> GraphWithNamedArgs:
    """A gradient graph that reruns the forward graph, and so needs only that graph's inputs.

    Its inputs are the incoming gradients and forward inputs that the old graph took, the other
    forward inputs, and then the old graph's extra inputs, such as accumulators.
    """
    info = grad_graph.grad_graph_info
    forward, old = info.forward_graph, grad_graph.graph
    graph = old.ir.create_empty_graph(f"{old.name}_recompute")

    with graph, popxl.in_sequence():
        expected, forward_args, old_args = [], {}, {}
        for t, connection in zip(old.inputs, info.expected_inputs):
            is_value = connection.connection_type == ExpectedConnectionType.Fwd
            if is_value and connection.fwd_tensor not in forward.inputs:
                continue
            expected.append(connection)
            old_args[t] = _input_like(t)
            if is_value:
                forward_args[connection.fwd_tensor] = old_args[t]
        for t in _by_name(t for t in forward.inputs if t not in forward_args):
            expected.append(ExpectedConnection(ExpectedConnectionType.Fwd, t))
            forward_args[t] = _input_like(t)
        old_args.update(_forward_inputs(old, _by_name(old.inputs[len(info.expected_inputs) :])))

        rerun = ops.call_with_info(forward, inputs_dict=forward_args)
        for t in ops.call(old, inputs_dict={**info.inputs_dict(rerun), **old_args}):
            popxl.graph_output(t)

    new_info = GradGraphInfo(graph, forward, tuple(expected), info.expected_outputs)
    return GraphWithNamedArgs.from_grad_graph(new_info, grad_graph.args.remap(old_args))


def _by_name(tensors: Iterable[popxl.Tensor]) -> List[popxl.Tensor]:
    return sorted(tensors, key=lambda t: t.name)
