"""Kernels for what a block does between its products. Only captured loops use them.

Each is one call into C. PyTorch is as fast, but its calls cannot be recorded.
"""

import functools
from functools import partial
from typing import Any, Callable, Iterator, List

import torch
from torch import Tensor

from ...ir.graph import Op, Shape
from ...ops import collectives, elementwise, shaping
from ...ops.reductions import LAYER_NORM
from ..protocol import Kernel, Operand, always, never
from .library import TYPES, Library, double
from .rows import EXACT_GELU, RELU, SILU, TANH_GELU


def kernels(library: Library) -> Iterator[Kernel]:
    def kernel(op: Op, run: Callable[..., Any], accepts: Callable[..., bool], **fixed: Any) -> Any:
        return Kernel("small", op, partial(run, library, **fixed), accepts, never, capturable=True)

    yield kernel(elementwise.ADD, _by_rows, _repeats_by_rows, multiplies=0)
    yield kernel(elementwise.MUL, _by_rows, _repeats_by_rows, multiplies=1)
    yield kernel(elementwise.GELU, _gelu, _are_floats)
    yield kernel(elementwise.SWISH, _activation, _are_floats, kind=SILU)
    yield kernel(elementwise.RELU, _activation, _are_floats, kind=RELU)
    yield kernel(LAYER_NORM, _layer_norm, _is_matrix_and_rows)
    for op in (collectives.ALL_REDUCE, collectives.SUM_FORWARDS, collectives.SUM_BOTH_WAYS):
        yield kernel(op, _sum, lambda t, group, how="add": how == "add" and _are_floats(t))
    yield kernel(collectives.ALL_GATHER, _gather, always)
    yield kernel(shaping.CONCAT, _concat, always)
    yield kernel(shaping.RESHAPE, _reshape, always)
    for op, accepts in (
        (shaping.TRANSPOSE, always),
        (shaping.SPLIT, always),
        (shaping.SLICE, lambda t, ranges: all(kept.step > 0 for kept in ranges)),
    ):
        assert op.run
        yield Kernel("view", op, op.run, accepts, never, capturable=True)


def _are_floats(first: Operand, *others: Operand, **attrs: Any) -> bool:
    """Whether all have one type that C takes, and none is empty."""
    return first.dtype in TYPES and all(
        t.dtype is first.dtype and all(t.shape) for t in (first, *others)
    )


def _repeats_by_rows(a: Operand, b: Operand) -> bool:
    return _are_floats(a, b) and a.shape[len(a.shape) - len(b.shape) :] == b.shape


def _is_matrix_and_rows(x: Operand, weight: Operand, bias: Operand, eps: float) -> bool:
    fits = len(x.shape) == 2 and weight.shape == bias.shape == x.shape[1:]
    return _are_floats(x, weight, bias) and fits


def _by_rows(library: Library, a: Tensor, b: Tensor, multiplies: int, dtype: Any = None) -> Tensor:
    out = a.new_empty(a.shape, dtype=dtype)
    tensors = library.contiguous(a), library.contiguous(b), out
    types = (TYPES[t.dtype] for t in tensors)
    library.call("add_or_multiply", *tensors, a.numel(), b.numel(), *types, multiplies)
    return out


def _sum(library: Library, members: List[Tensor], group: Any, how: str = "add") -> Tensor:
    """Sum in float32, so as to round only once."""
    *others, last = members
    if not others:
        return library.copy(last, last.new_empty(last.shape))
    add = partial(_by_rows, library, multiplies=0)
    return add(functools.reduce(partial(add, dtype=torch.float32), others), last, dtype=last.dtype)


def _activation(library: Library, x: Tensor, kind: int) -> Tensor:
    out = x.new_empty(x.shape)
    library.call("activation", library.contiguous(x), out, x.numel(), TYPES[x.dtype], kind)
    return out


def _gelu(library: Library, x: Tensor, approximate: str = "none") -> Tensor:
    return _activation(library, x, TANH_GELU if approximate == "tanh" else EXACT_GELU)


def _layer_norm(library: Library, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out, tensors = x.new_empty(x.shape), map(library.contiguous, (x, weight, bias))
    library.call("layer_norm", *tensors, out, *x.shape, TYPES[x.dtype], double(eps))
    return out


def _concat(library: Library, *pieces: Tensor, axis: int) -> Tensor:
    sizes, shape = [piece.shape[axis] for piece in pieces], pieces[0].shape
    out = pieces[0].new_empty((*shape[:axis], sum(sizes), *shape[axis + 1 :]))
    for piece, place in zip(pieces, out.split_with_sizes(sizes, axis)):
        library.copy(piece, place)
    return out


def _gather(library: Library, members: List[Tensor], group: Any, axis: int) -> Tensor:
    return _concat(library, *members, axis=axis)


def _reshape(library: Library, t: Tensor, shape: Shape, meta_shape: Shape = ()) -> Tensor:
    return library.contiguous(t).view(shape)
