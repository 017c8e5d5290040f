"""Root-mean-square normalisation of the last axis, computed in float32."""

from typing import Any, List, Tuple

from torch import Tensor

from ..ir.graph import Flow, Op, ProgramError, Spec


def _inverse_size(rows: Tensor, eps: float) -> Tensor:
    return (rows.square().mean(-1, keepdim=True) + eps).rsqrt()


def _normalise(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    rows = x.float()
    return (rows * _inverse_size(rows, eps) * (weight.float() + offset)).to(x.dtype)


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float
) -> Tuple[Tensor, Tensor]:
    inverse = _inverse_size(x.float(), eps)
    normed, scaled = x * inverse, grad * (weight.float() + offset)
    of_x = (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) * inverse
    return of_x.to(x.dtype), (grad * normed).sum_to_size(weight.shape).to(x.dtype)


def _specs(x: Spec, weight: Spec, **attrs: Any) -> List[Spec]:
    if not x.dtype.is_floating_point or weight != Spec(x.shape[-1:], x.dtype):
        raise ProgramError(f"The rows of {x} cannot be normalised with a weight of {weight}.")
    return [x]


RMS_NORM_GRADIENTS = Op(
    "rms_norm_gradients",
    _gradients,
    Flow.REFUSED,
    lambda grad, x, weight, **attrs: [x, weight],
    fast_only=True,
)
#: The normalised rows are multiplied by `weight + offset`.
RMS_NORM = Op(
    "rms_norm",
    _normalise,
    lambda tape, node, grad: tape(RMS_NORM_GRADIENTS, grad, *node.inputs, **node.attrs),
    _specs,
    fast_only=True,
)
