"""Ops that rearrange elements, at positions fixed when the graph is built."""

import itertools
from typing import Any, Callable, Iterator, List, Tuple, TypeVar

import torch
from torch import Tensor

from ..ir.graph import Flow, Node, Op, ProgramError, Result, Shape, Spec, Value
from .specs import like_first

_Held = TypeVar("_Held")


def _inverse(node: Node) -> Any:
    """Return the attributes with which a node's op turns its result back into its operand."""
    if node.op is RESHAPE:
        return {"shape": node.inputs[0].shape, "meta_shape": node.inputs[0].spec.meta_shape}
    if node.op is TRANSPOSE:
        order = node.attrs["order"]
        return {"order": tuple(order.index(axis) for axis in range(len(order)))}
    return node.attrs


def _undo(tape: Any, node: Node, grad: Value) -> List[Value]:
    return [tape(node.op, grad, **_inverse(node))]


RESHAPE = Op(
    "reshape",
    lambda t, shape, meta_shape=(): t.reshape(shape),
    _undo,
    lambda t, shape, meta_shape=(): [Spec(shape, t.dtype, meta_shape)],
    Result.VIEW,
)
TRANSPOSE = Op("transpose", lambda t, order: t.permute(order), _undo, result=Result.VIEW)
BROADCAST = Op(
    "broadcast",
    lambda t, spec: t.expand(spec.shape),
    lambda tape, node, grad: (grad,),
    lambda t, spec: [spec],
    Result.REPEATS,
)


def _slice(t: Tensor, ranges: Tuple[range, ...]) -> Tensor:
    """Keep the positions that `ranges` lists for each leading axis."""
    for axis, kept in enumerate(ranges):
        rising = kept if kept.step > 0 else kept[::-1]
        t = t[(slice(None),) * axis + (slice(rising.start, max(rising.stop, 0), rising.step),)]
        if kept.step < 0:
            t = t.flip(axis)
    return t


def _update_slice(t: Tensor, part: Tensor, ranges: Tuple[range, ...]) -> Tensor:
    falling = [axis for axis, kept in enumerate(ranges) if kept.step < 0]
    rising = tuple(kept if kept.step > 0 else kept[::-1] for kept in ranges)
    _slice(t, rising).copy_(part.flip(falling) if falling else part)
    return t


def _slice_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    return [tape(UPDATE_SLICE, tape.zeros(node.inputs[0].spec), grad, **node.attrs)]


SLICE = Op(
    "slice",
    _slice,
    _slice_gradient,
    lambda t, ranges: [Spec((*map(len, ranges), *t.shape[len(ranges) :]), t.dtype)],
    Result.VIEW,
)
UPDATE_SLICE = Op("update_slice", _update_slice, infer=like_first, mutates=1)

SPLIT = Op(
    "split",
    lambda t, sizes, axis: t.split_with_sizes(sizes, axis) if len(sizes) > 1 else t,
    lambda tape, node, *grads: (tape(CONCAT, *grads, axis=node.attrs["axis"]),),
    result=Result.VIEW,
)


def _pieces(concat: Node) -> List[Tuple[range, ...]]:
    """Return the ranges of the result that each operand fills."""
    axis = concat.attrs["axis"]
    whole = [range(size) for size in concat.outputs[0].shape[:axis]]
    edges = [0, *itertools.accumulate(piece.shape[axis] for piece in concat.inputs)]
    return [(*whole, range(start, stop)) for start, stop in zip(edges, edges[1:])]


def _concat_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    return [tape(SLICE, grad, ranges=ranges) for ranges in _pieces(node)]


def _concat_specs(*pieces: Spec, axis: int) -> List[Spec]:
    # By hand, since PyTorch takes seconds to import its rule for meta tensors.
    others = {(piece.shape[:axis], piece.shape[axis + 1 :], len(piece.shape)) for piece in pieces}
    if len(others) > 1:
        raise ProgramError(f"Only axis {axis} may differ among {[p.shape for p in pieces]}.")
    before, after, _ = others.pop()
    return [Spec((*before, sum(piece.shape[axis] for piece in pieces), *after), pieces[0].dtype)]


CONCAT: Op = Op(
    "concat", lambda *pieces, axis: torch.cat(pieces, axis), _concat_gradient, _concat_specs
)


def pad_flat(t: Tensor, shape: Shape) -> Tensor:
    missing = shape[0] - t.numel()
    return torch.cat([t.reshape(-1), t.new_zeros(missing)]) if missing else t.reshape(-1)


#: Flattens, and adds zeros at the end.
PAD_FLAT = Op(
    "pad_flat", pad_flat, Flow.PYTORCH, lambda t, shape: [Spec(shape, t.dtype)], Result.VIEW
)


def write_back(
    view: Node, written: _Held, read: Callable[[Value], _Held], add: Callable[..., _Held]
) -> Iterator[Tuple[Value, _Held]]:
    """Yield each base of a view, with its new content once the view holds `written`.

    `read(value)` is what a value holds now, and `add(op, operands, spec, **attrs)` applies an op.
    """
    base = view.inputs[0]
    if view.op is CONCAT:
        for piece, ranges in zip(view.inputs, _pieces(view)):
            yield piece, add(SLICE, [written], piece.spec, ranges=ranges)
    elif view.op is SLICE:
        yield base, add(UPDATE_SLICE, [read(base), written], base.spec, **view.attrs)
    else:
        yield base, add(view.op, [written], base.spec, **_inverse(view))
