"""Matrix products, and the rotation of queries and keys."""

from typing import Any, Callable, List, Optional

import torch
from torch import Tensor

from ..ir.dtypes import dtype, float32, float_type
from ..ir.graph import Node, Op, ProgramError, Spec, Value
from .elementwise import CAST, NEGATE
from .shaping import TRANSPOSE
from .specs import broadcast_shapes, floating, of_numbers

#: A product with a size no larger than this takes as long as its operands take to read.
THIN = 64
# A CPU adds a large product in bands of so many elements, whose memory glibc reuses without page
# faults. With fewer rows than this, packing the right operand for each band would cost more.
_BAND, _LEAST_BAND_ROWS = 1 << 22, 256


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


def widen_half(t: Tensor) -> Tensor:
    """Return `t` in float32 if it is in half precision on a CPU, which may multiply that slowly."""
    return t.float() if t.is_cpu and t.dtype in (torch.float16, torch.bfloat16) else t


def matmul(
    a: Tensor, b: Tensor, bias: Optional[Tensor] = None, *, to: dtype, widen: Callable = widen_half
) -> Tensor:
    """Return `a @ b + bias` as the type `to`."""
    a = a.float() if to is float32 else widen(a)
    b, bias = b.to(a.dtype), bias if bias is None else bias.to(a.dtype)
    return (torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)).to(to.storage)


def add_product(total: Tensor, a: Tensor, b: Tensor, widen: Callable = widen_half) -> Tensor:
    """Add `a @ b` to `total`, for matrices."""
    a = widen(a)
    b = b.to(a.dtype)
    if a.dtype is total.dtype:
        return total.addmm_(a, b)
    if not total.is_cpu or total.numel() <= _BAND:
        return total.add_(a @ b)
    height = max(_LEAST_BAND_ROWS, _BAND // total.shape[1])
    for band, rows in zip(total.split(height), a.split(height)):
        band.add_(rows @ b)
    return total


MATMUL_INTO = Op("matmul_into", add_product, mutates=1)
#: Both operands have two axes or more. The compiler may add a third operand, a bias.
MATMUL = Op("matmul", matmul, _matmul_gradient, of_numbers(_matmul_specs), accumulating=MATMUL_INTO)
#: The compiler's name for a matmul of matrices of one type, whose weight its kernel has packed.
PACKED_MATMUL = Op(
    "packed_matmul",
    lambda x, weight, bias=None: matmul(x, weight, bias, to=float_type(x)),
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


#: Rotates neighbouring pairs of features. `t` is (batch, sequence, heads, features).
ROTATE = Op("rotary_pos_embed", _rotate, _rotate_back, floating)
