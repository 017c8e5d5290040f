"""A gated activation and its gradient, which the compiler forms for a backend that has kernels."""

from typing import Any, Dict, Optional, Tuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ir.graph import Op
from .elementwise import GELU, SWISH

_APPROXIMATIONS = {"gelu": "none", "gelu_tanh": "tanh"}


def activation_of(op: Op, attrs: Dict[str, Any]) -> Optional[str]:
    """Return the `activation` attribute that stands for an op, if any does."""
    if op is GELU:
        return "gelu_tanh" if attrs.get("approximate") == "tanh" else "gelu"
    return "swish" if op is SWISH else None


def _gate(gates: Tensor, values: Tensor, activation: str) -> Tuple[Tensor, Tensor]:
    form = _APPROXIMATIONS.get(activation)
    activated = F.gelu(gates, approximate=form) if form else F.silu(gates)
    return activated * values, activated


def _gradients(
    grad: Tensor, gates: Tensor, values: Tensor, activated: Tensor, activation: str
) -> Tensor:
    if form := _APPROXIMATIONS.get(activation):
        of_gates = torch.ops.aten.gelu_backward(grad * values, gates, approximate=form)
    else:
        of_gates = torch.ops.aten.silu_backward(grad * values, gates)
    return torch.cat([of_gates, grad * activated], 1)


#: Of two matrices. Gives the product, and the activated gates.
GATE = Op("gate", _gate)
#: Gives the gates' gradient and the values', side by side.
GATE_GRADIENTS = Op("gate_gradients", _gradients)
