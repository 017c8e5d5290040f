"""Ops that rearrange elements, at positions fixed when the graph is built."""

import itertools
from typing import Any, List, Tuple

import torch
from torch import Tensor

from ..graph import Flow, Node, Op, ProgramError, Result, Shape, Spec, Value


def undo_view(op: Op, source: Spec, **attrs: Any) -> Any:
    """The attributes with which `op` turns its result back into an operand of type `source`."""
    if op is RESHAPE:
        return {"shape": source.shape, "meta_shape": source.meta_shape}
    if op is TRANSPOSE:
        order = attrs["order"]
        return {"order": tuple(order.index(axis) for axis in range(len(order)))}
    return attrs


def _undo(tape: Any, node: Node, grad: Value) -> List[Value]:
    return [tape(node.op, grad, **undo_view(node.op, node.inputs[0].spec, **node.attrs))]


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
    """`ranges` lists the kept positions along each leading axis."""
    for axis, kept in enumerate(ranges):
        rising = kept if kept.step > 0 else kept[::-1]
        t = t[(slice(None),) * axis + (slice(rising.start, max(rising.stop, 0), rising.step),)]
        if kept.step < 0:
            t = t.flip(axis)
    return t


SLICE = Op("slice", _slice, Flow.PYTORCH, result=Result.VIEW)

SPLIT = Op(
    "split",
    lambda t, sizes, axis: t.split_with_sizes(sizes, axis) if len(sizes) > 1 else t,
    lambda tape, node, *grads: (tape(CONCAT, *grads, axis=node.attrs["axis"]),),
    result=Result.VIEW,
)


def _concat_gradient(tape: Any, node: Node, grad: Value) -> List[Value]:
    axis = node.attrs["axis"]
    whole = [range(size) for size in grad.shape[:axis]]
    edges = [0, *itertools.accumulate(piece.shape[axis] for piece in node.inputs)]
    return [tape(SLICE, grad, ranges=(*whole, range(a, b))) for a, b in zip(edges, edges[1:])]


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


def _pad_flat(t: Tensor, shape: Shape) -> Tensor:
    missing = shape[0] - t.numel()
    return torch.cat([t.reshape(-1), t.new_zeros(missing)]) if missing else t.reshape(-1)


#: Flattens, and adds zeros at the end.
PAD_FLAT = Op(
    "pad_flat", _pad_flat, Flow.PYTORCH, lambda t, shape: [Spec(shape, t.dtype)], Result.VIEW
)
