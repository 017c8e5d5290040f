"""Matrix products, and the rotation of queries and keys."""

from typing import Any, List, Optional

import torch
from torch import Tensor

from ..backends.cpu import matmul as kernels
from ..ir.dtypes import dtype
from ..ir.graph import Node, Op, ProgramError, Spec, Value
from .elementwise import CAST, NEGATE
from .shaping import TRANSPOSE
from .specs import broadcast_shapes, floating, of_numbers


def _matmul_specs(a: Spec, b: Spec, to: dtype) -> List[Spec]:
    if a.shape[-1] != b.shape[-2]:
        batched = " T reverses all axes: to swap the last two, pass transpose a permutation."
        raise ProgramError(
            f"matmul needs equal inner sizes, not {a.shape} and {b.shape}."
            + (batched if max(len(a.shape), len(b.shape)) > 2 else "")
        )
    return [Spec((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), to)]


def _matmul_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    def flipped(t: Value) -> Value:
        rank = len(t.shape)
        return tape(TRANSPOSE, t, order=(*range(rank - 2), rank - 1, rank - 2))

    a, b = node.inputs
    if grad.dtype is not a.dtype:
        grad = tape(CAST, grad, to=a.dtype)
    return [tape(MATMUL, grad, flipped(b), to=a.dtype), tape(MATMUL, flipped(a), grad, to=a.dtype)]


def _matmul(a: Tensor, b: Tensor, bias: Optional[Tensor] = None, *, to: dtype) -> Tensor:
    return kernels.matmul(a, b, bias, to.storage)


#: Both operands have two axes or more. The compiler may add a third, a bias.
MATMUL = Op(
    "matmul",
    _matmul,
    _matmul_gradient,
    of_numbers(_matmul_specs),
    adds_into=lambda total, a, b, to: kernels.add_product(total, a, b),
)


def _rotate(t: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    width = 2 * sin.shape[-1]
    pairs = t[..., :width].float().contiguous().unflatten(-1, (-1, 2))
    turns = torch.complex(cos.float(), sin.float()).unsqueeze(-2)
    turned = torch.view_as_real(torch.complex(pairs[..., 0], pairs[..., 1]) * turns)
    return torch.cat([turned.flatten(-2).to(t.dtype), t[..., width:]], -1)


def _rotate_back(tape: Any, node: Node, grad: Value) -> List[Value]:
    _, sin, cos = node.inputs
    return [tape(ROTATE, grad, tape(NEGATE, sin), cos)]


#: Turns neighbouring pairs of features. `t` is (batch, sequence, heads, features).
ROTATE = Op("rotary_pos_embed", _rotate, _rotate_back, floating)
