"""The gradient of an op that has no rule of its own: PyTorch differentiates its function."""

from typing import Any

import torch
from torch import Tensor

from ..ir.graph import Flow, Op, Result


def _by_pytorch(grad: Tensor, *operands: Tensor, of: Op, attrs: Any, index: int) -> Tensor:
    assert of.run
    leaf = operands[index].detach().requires_grad_()
    arguments = [leaf if place == index else t for place, t in enumerate(operands)]
    with torch.enable_grad():
        arguments[: of.mutates] = [t.clone() for t in arguments[: of.mutates]]
        return torch.autograd.grad(of.run(*arguments, **attrs), leaf, grad)[0]


#: The gradient of operand `index` of the op `of`, which has one result.
BY_PYTORCH = Op(
    "pytorch_gradient",
    _by_pytorch,
    Flow.REFUSED,
    lambda grad, *operands, of, attrs, index: [operands[index]],
    Result.REPEATS,
)


def label(op: Op, attrs: Any) -> str:
    """Return the op's name in listings and profiles."""
    return f"{attrs['of'].name}_grad" if op is BY_PYTORCH else op.name
