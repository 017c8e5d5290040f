"""Cases of the ops that rearrange tensors, and of their views."""

import numpy as np
import popxl
import torch
from core_op_cases import (
    CUBE,
    HALF,
    ROW,
    A,
    B,
    Case,
    X,
    Y,
    given,
    same,
)
from core_programs import random
from popart import popart_exception as PE
from popxl import ops


def _through(view):
    """Adds to a view of the first input, and returns that input."""

    def op(t, addend):
        ops.add_(view(t), addend)
        return ops.identity(t)

    return op


def _added(t, key, addend):
    total = t.clone()
    total[key] += addend
    return total


def _left_alone(copy):
    def op(t):
        ops.relu_(copy(t))
        return ops.identity(t)

    return op


CASES = [
    given(
        "reshape", (CUBE,), lambda t: t.reshape(4, 6), (-1, 6), grads=A, bad=((ValueError, ROW),)
    ),
    given("reshape_", (X,), lambda t: t.reshape(6, 2), [6, 2], blocked=True),
    Case("flatten_", (X,), torch.flatten, blocked=True),
    given(
        "transpose:order",
        (CUBE,),
        lambda t: t.permute(1, 2, 0),
        (1, 2, 0),
        grads=A,
        bad=((ValueError, X),),
    ),
    Case("transpose:T", (CUBE,), lambda t: t.permute(2, 1, 0), lambda t: t.T, A),
    Case("transpose_", (X,), lambda t: t.T, blocked=True),
    Case(
        "transpose_:written through",
        (CUBE, random(3, 4, 2)),
        lambda a, b: a + b.permute(2, 0, 1),
        lambda a, b: (
            ops.add_(a.transpose_((1, 2, 0)).flatten_(), b.flatten())
            .reshape((3, 4, 2))
            .transpose((2, 0, 1))
        ),
        writes=True,
    ),
    Case("squeeze", (random(1, 3, 1),), torch.squeeze, grads=A),
    given("squeeze:axes", (random(1, 3, 1),), lambda t: t[..., 0], [-1], bad=((ValueError, X),)),
    Case(
        "concat",
        (X, Y[:, :1]),
        lambda *ts: torch.cat(ts, 1),
        lambda *ts: ops.concat(ts, -1),
        B,
        bad=((TypeError, X, HALF), (PE, X, Y[:1])),
    ),
    Case(
        "split",
        (X,),
        lambda t: t[:, 2:],
        lambda t: ops.split(t, 2, 1)[1],
        A,
        bad=((ValueError, X.T),),
    ),
    Case("split:sizes", (X,), lambda t: t[1:], lambda t: ops.split(t, [1, 2])[1], A),
    Case("init", (), lambda: torch.zeros(2, 3), lambda: ops.init((2, 3), popxl.float32)),
    Case("concat_", (X, Y), lambda *ts: torch.cat(ts), lambda *ts: ops.concat_(ts), blocked=True),
    given("slice_", (X,), lambda t: t[:, 1:3], 1, 3, 1, 1, blocked=True),
    Case(
        "slice_:written through",
        (X, Y[1:, :3]),
        lambda t, y: _added(t, np.s_[:2, 1:], y.flip(1)),
        _through(lambda t: ops.slice_(t, [0, 3], [2, 0], [1, -1])),
        writes=True,
    ),
    Case(
        "concat_:written through",
        (X, Y[:2].T),
        lambda t, y: _added(t, [2, 0], y.T),
        _through(lambda t: ops.concat_([ops.slice_(t, 2), ops.slice_(t, 0, 1)]).T_),
        writes=True,
    ),
    Case("detach_:written through", (X, Y), torch.add, _through(ops.detach_), writes=True),
    Case("flatten:diag", (X,), torch.diag, lambda t: t.diag(), A, bad=((ValueError, ROW),)),
    Case("flatten:tall diag", (random(5, 2),), torch.diag, lambda t: t.diag(), A),
    Case("split:whole", (X,), same, lambda t: ops.split(t, 1)[0], A),
    given(
        "subsample", (CUBE,), lambda t: t[:, ::2, ::3], [1, 2, 3], grads=A, bad=((ValueError, X),)
    ),
    given("subsample:one int", (X,), lambda t: t[::2], 2, grads=A, bad=((ValueError, X[0, 0]),)),
]

for name, copy in {
    "reshape": lambda t: t.reshape((4, 3)),
    "flatten": ops.flatten,
    "transpose": ops.transpose,
    "slice": lambda t: ops.slice(t, 1),
    "slice:indexing": lambda t: t[1:],
    "concat": lambda t: ops.concat([t]),
    "split": lambda t: ops.split(t, 3)[0],
    "squeeze": ops.squeeze,
    "detach": ops.detach,
    "identity": ops.identity,
    "cast": lambda t: ops.cast(t, t.dtype),
    "dynamic_slice": lambda t: ops.dynamic_slice(t, popxl.constant(1), [0], [2], True),
}.items():
    CASES.append(Case(f"{name}:is a copy", (X,), same, _left_alone(copy)))
