"""Gradient graphs that a module writes itself, in `build_grad`."""

from typing import TYPE_CHECKING, Any, Dict, Iterable, List, Mapping, Sequence, Union

import popxl
from popxl import ops
from popxl.transforms.autodiff import ExpectedConnection, ExpectedConnectionType, GradGraphInfo
from popxl_addons.graph import GraphWithNamedArgs, TensorMap, _input_like
from popxl_addons.utils import suffix_graph_name

if TYPE_CHECKING:
    from popxl_addons.module import Module

_Tensors = Sequence[popxl.Tensor]


def trace_build_grad(
    module: "Module", forward: GraphWithNamedArgs, provided: _Tensors, required: _Tensors
) -> GradGraphInfo:
    """Make a graph of `build_grad`. Its inputs are the incoming gradients, then what was saved."""
    aux, ir = forward.aux or {}, forward.graph.ir
    saved = list(dict.fromkeys(t for t in aux.values() if isinstance(t, popxl.Tensor)))
    with ir.create_empty_graph(suffix_graph_name(forward.graph.name, "grad")) as graph:
        incoming = {_input_like(t, f"Gradient___{t.name}"): t for t in provided}
        local = {t: _input_like(t) for t in saved}
        outer = module.aux, module.var_grad
        module.aux = {k: local[v] if isinstance(v, popxl.Tensor) else v for k, v in aux.items()}
        module.var_grad = {}
        try:
            grads = _gradients(module, forward, required, module.build_grad(*incoming))
        finally:
            module.aux, module.var_grad = outer
        # Copied, because one tensor may be the gradient of several inputs.
        outgoing = {ops.identity(grads[t]): t for t in required}
        for grad in outgoing:
            popxl.graph_output(grad)
    return connect(forward.graph, graph, incoming, outgoing, saved)


def connect(
    forward: popxl.Graph,
    gradient: popxl.Graph,
    incoming: TensorMap,
    outgoing: TensorMap,
    saved: Union[TensorMap, Iterable[popxl.Tensor]],
) -> GradGraphInfo:
    """Pair a gradient graph's inputs and outputs with the forward tensors that they stand for."""
    if not isinstance(saved, Mapping):
        saved = dict(zip((t for t in gradient.inputs if t not in incoming), saved))
    _require_pairs(gradient.inputs, {**saved, **incoming}, forward)
    _require_pairs(gradient.outputs, outgoing, forward)
    with forward:
        for t in saved.values():
            if t not in forward.inputs + forward.outputs:
                popxl.graph_output(t)
    value, grad = ExpectedConnectionType.Fwd, ExpectedConnectionType.FwdGrad
    inputs = [
        ExpectedConnection(grad, incoming[t])
        if t in incoming
        else ExpectedConnection(value, saved[t])
        for t in gradient.inputs
    ]
    outputs = [ExpectedConnection(grad, outgoing[t]) for t in gradient.outputs]
    return GradGraphInfo(gradient, forward, inputs, outputs)


def _gradients(
    module: "Module", forward: GraphWithNamedArgs, required: _Tensors, result: Any
) -> Dict[popxl.Tensor, popxl.Tensor]:
    """Return each required input's gradient, from `build_grad`'s results and `var_grad`."""
    owner = f"{type(module).__name__}.build_grad"
    keys = {t: key for key, t in forward.args.to_dict().items()}
    others = [t for t in required if t not in keys]
    returned: List[popxl.Tensor] = (
        [result] if isinstance(result, popxl.Tensor) else list(result or ())
    )
    if len(returned) != len(others):
        raise ValueError(
            f"{owner} must return the gradients of {[t.name for t in others]}, but returned "
            f"{len(returned)}. Leave inputs with no gradient out of grads_required, and put "
            "those of variables in self.var_grad."
        )
    variables = {t: keys[t] for t in required if t in keys}
    if missing := [key for key in variables.values() if key not in module.var_grad]:
        raise ValueError(f"{owner} must put the gradients of {missing} in self.var_grad.")
    return {**dict(zip(others, returned)), **{t: module.var_grad[k] for t, k in variables.items()}}


def _require_pairs(tensors: _Tensors, partners: TensorMap, forward: popxl.Graph) -> None:
    for t in tensors:
        if partners.get(t) not in forward:
            raise ValueError(f"{t!r} is paired with no tensor of {forward.name}.")
        if (t.shape, t.dtype) != (partners[t].shape, partners[t].dtype):
            raise ValueError(f"{t!r} must have the shape and dtype of {partners[t]!r}.")
