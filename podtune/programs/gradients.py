"""Gradient graphs that add to totals, so that a batch can be divided in any way."""

from typing import Sequence

import popxl
import popxl_addons as addons
from popxl import Tensor, ops
from popxl_addons import GraphWithNamedArgs, NamedTensors

from modelling import kernels
from modelling.stages import Stage


def accumulating_gradient(
    stage: Stage, forward: GraphWithNamedArgs, inputs: Sequence[Tensor]
) -> GraphWithNamedArgs:
    """Gives the gradients of `inputs`, and adds the trained weights' to float32 inputs, `totals`.

    The addons' own accumulators are running means in the weights' precision: they would weigh
    micro-batches equally, however few tokens they supervise, and lose small terms.
    """
    weights = {name: t for name, t in forward.args.to_dict().items() if stage.trains(name)}
    pieces = kernels.recomputed_attention_pieces(forward.graph)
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
