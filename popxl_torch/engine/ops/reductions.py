"""Reductions, and the normalisations built on them."""

from typing import Any, Callable, List, Tuple

import torch
from torch import Tensor

from ..ir import dtypes
from ..ir.graph import Flow, Node, Op, Result, Shape, Spec, Value
from .shaping import BROADCAST, RESHAPE
from .specs import floating, like_first, of_numbers


def _reduced(t: Spec, axes: Shape, keepdims: bool) -> List[Spec]:
    kept = [(1 if axis in axes else n) for axis, n in enumerate(t.shape)]
    shape = kept if keepdims else [n for axis, n in enumerate(kept) if axis not in axes]
    return [Spec(tuple(shape), t.dtype)]


def _reduction(
    name: str, reduce: Callable[..., Tensor], gradient: Any = Flow.PYTORCH, bools: bool = False
) -> Op:
    def run(t: Tensor, axes: Shape, keepdims: bool) -> Tensor:
        # PyTorch reads an empty list of axes as all of them.
        result = reduce(t, axes, keepdims) if axes else reduce(t[None], (0,), False)
        return result.to(t.dtype)

    return Op(name, run, gradient, _reduced if bools else of_numbers(_reduced))


def _sum_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    source = node.inputs[0].spec
    (kept,) = _reduced(source, node.attrs["axes"], keepdims=True)
    return [tape(BROADCAST, tape(RESHAPE, grad, shape=kept.shape), spec=source)]


def _along_one_axis(reduce: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    """Extend to several axes a function that reduces only the last."""

    def run(t: Tensor, axes: Shape, keepdims: bool) -> Tensor:
        result = reduce(t.movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes)))
        kept = [1 if axis in axes else size for axis, size in enumerate(t.shape)]
        return result.reshape(kept) if keepdims else result

    return run


SUM = _reduction("sum", torch.sum, _sum_gradient, bools=True)
MEAN = _reduction("mean", lambda t, *over: (t if t.is_floating_point() else t.double()).mean(*over))
MAX = _reduction("max", torch.amax, bools=True)
MIN = _reduction("min", torch.amin, bools=True)
LOGSUMEXP = _reduction("logsumexp", torch.logsumexp)
SUMSQUARE = _reduction("sumsquare", lambda t, *over: t.square().sum(*over))
L1 = _reduction("l1", lambda t, *over: t.abs().sum(*over))
L2 = _reduction("l2", lambda t, *over: torch.linalg.vector_norm(dtypes.widened(t), 2, *over))
LOGSUM = _reduction("logsum", lambda t, *over: dtypes.widened(t).sum(*over).log())
PROD = _reduction("prod", _along_one_axis(lambda t: t.prod(-1)), bools=True)
#: Of an even number of elements, the lower of the middle two.
MEDIAN = _reduction("median", _along_one_axis(lambda t: t.median(-1).values))
CUMSUM = Op(
    "cumsum", lambda t, axis: t.cumsum(axis, dtype=t.dtype), Flow.PYTORCH, of_numbers(like_first)
)

ARG_EXTREME = Op(
    "arg_extreme",
    lambda t, find, axis, keepdims: find(t, axis, keepdims).int(),
    infer=of_numbers(
        lambda t, find, axis, keepdims: _reduced(Spec(t.shape, dtypes.int32), (axis,), keepdims)
    ),
)

#: Undoes a broadcast.
SUM_TO = Op(
    "sum_to",
    lambda t, spec: t.sum_to_size(spec.shape),
    lambda tape, node, grad: (tape(BROADCAST, grad, spec=node.inputs[0].spec),),
    lambda t, spec: [spec],
    Result.VIEW,
)

SOFTMAX = Op(
    "softmax", lambda t, axis: t.flatten(axis).softmax(-1).view(t.shape), Flow.PYTORCH, floating
)


def _group_norm(t: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
    rows, weight, bias = (dtypes.widened(operand).contiguous() for operand in (t, weight, bias))
    return torch.group_norm(rows, groups, weight, bias, eps).to(t.dtype)


GROUP_NORM = Op("group_norm", _group_norm, Flow.PYTORCH, floating)


def _layer_norm_gradients(
    grad: Tensor, t: Tensor, weight: Tensor, eps: float
) -> Tuple[Tensor, Tensor, Tensor]:
    # In float32, since PyTorch sums the weight's gradient over the rows in the input's precision.
    rows, scale, width = t.float(), weight.float(), t.shape[1:]
    _, mean, inverse_deviation = torch.native_layer_norm(rows, width, None, None, eps)
    dt, dweight, dbias = torch.ops.aten.native_layer_norm_backward(
        grad.float(), rows, width, mean, inverse_deviation, scale, scale, [True] * 3
    )
    return dt.to(t.dtype), dweight.to(t.dtype), dbias.to(t.dtype)


LAYER_NORM_GRADIENTS = Op(
    "layer_norm_gradients",
    _layer_norm_gradients,
    Flow.REFUSED,
    lambda grad, t, weight, eps: [t, weight, weight],
)
#: One group over the rows of a matrix.
LAYER_NORM = Op(
    "layer_norm",
    lambda t, weight, bias, eps: torch.layer_norm(t, weight.shape, weight, bias, eps),
    lambda tape, node, grad: tape(LAYER_NORM_GRADIENTS, grad, *node.inputs[:2], **node.attrs),
    floating,
)
