"""Cases of reductions, norms and products."""

import operator

import numpy as np
import popxl
import torch
import torch.nn.functional as F
from core_op_cases import (
    ABC,
    CUBE,
    HALF,
    ROW,
    SCALAR,
    A,
    B,
    Case,
    M,
    N,
    U,
    X,
    Y,
    given,
    ints,
    same,
)
from core_programs import random
from popart import popart_exception as PE
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_tables

CASES = []


def _lower_median(t, axes, keepdims=False):
    middle = np.quantile(t.detach().numpy(), 0.5, axes, keepdims=True, method="lower")
    return (t * (t == torch.tensor(middle))).sum(axes, keepdims)


for name, reference in {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
    "sumsquare": lambda t, *over: (t * t).sum(*over),
    "l1": lambda t, *over: t.abs().sum(*over),
    "l2": lambda t, *over: (t * t).sum(*over).sqrt(),
    "logsum": lambda t, *over: t.sum(*over).log(),
    "prod": lambda t, *over: t.log().sum(*over).exp(),
    "median": _lower_median,
}.items():
    data = abs(CUBE) + 0.5 if name in ("logsum", "prod") else CUBE
    CASES += [
        Case(name, (data,), lambda t, f=reference: f(t, ABC), grads=A),
        given(f"{name}:last", (data,), lambda t, f=reference: f(t, -1), -1, grads=A),
        given(
            f"{name}:kept",
            (data,),
            lambda t, f=reference: f(t, (0, 2), True),
            [0, 2],
            True,
            grads=A,
            bad=((ValueError, X),),
        ),
    ]

CASES += [
    Case("sum:uint32", (U,), lambda t: t.sum() % 2**32),
    Case("argmax", (X,), lambda t: t.argmax(0).int(), blocked=True),
    given("argmin", (X,), lambda t: t.argmin(1, True).int(), -1, True),
    given("cumsum", (X,), lambda t: t.cumsum(1), 1, grads=A),
    Case("lamb_square", (random(50, 50),), lambda t: (t * t).sum()),
    given("softmax", (CUBE,), lambda t: t.softmax(-1), -1, grads=A, bad=((PE, N),)),
    given("softmax:joint", (CUBE,), lambda t: t.exp() / t.exp().sum((1, 2), True), 1, grads=A),
    given(
        "layer_norm",
        (X, ROW, Y[0]),
        lambda t, w, b: F.layer_norm(t, (4,), w, b, 0.1),
        0.1,
        grads=ABC,
        bad=((PE, CUBE, ROW, ROW), (PE, HALF, ROW, ROW)),
    ),
    given(
        "group_norm",
        (random(2, 4, 3), ROW, Y[0]),
        lambda t, w, b: F.group_norm(t, 2, w, b, 0.1),
        2,
        0.1,
        grads=ABC,
    ),
    Case("matmul", (X, Y.T), torch.matmul, grads=B, bad=((PE, X, Y), (PE, X, SCALAR))),
    Case("matmul:batched", (CUBE, random(5, 1, 4, 2)), torch.matmul, operator.matmul, B),
    Case("matmul:vector on the left", (ROW, Y.T), torch.matmul, grads=B),
    Case("matmul:vector on the right", (CUBE, ROW), torch.matmul, grads=B),
    Case("matmul:vectors", (ROW, Y[0]), torch.matmul, grads=B),
    given(
        "matmul:widened",
        (HALF, HALF.T),
        lambda a, b: a.float() @ b.float(),
        None,
        popxl.float32,
        grads=B,
    ),
    Case("mean:int", (ints(7, 8, 8),), lambda t: torch.tensor(7).int()),
    Case("prod:int", (M,), lambda t: torch.tensor(48).int()),
    given("sum:no axes", (X,), same, [], grads=A),
    Case("matmul:int", (np.stack([N, M]), np.stack([N, M]).T), torch.matmul),
    Case("matmul:array on the left", (X,), lambda t: torch.tensor(Y).T @ t, lambda t: Y.T @ t, A),
    given("matmul:hints", (X, Y.T), torch.matmul, 0.2, None, popxl.float16, grads=B),
    Case(
        "layer_norm:three axes",
        (CUBE, ROW[:3], Y[:, 0]),
        lambda t, w, b: F.layer_norm(t, (3, 4)) * w[:, None] + b[:, None],
        grads=ABC,
    ),
    given(
        "group_norm:large halves",
        (HALF * 300, HALF[0], HALF[1]),
        lambda *ts: F.group_norm(ts[0].float(), 2, ts[1].float(), ts[2].float()).half(),
        2,
        bad=((PE, X[:, :3], ROW[:3], ROW[:3]),),
    ),
]


def _rotated(t, sin, cos):
    even, odd, sin, cos = t[..., 0:4:2], t[..., 1:4:2], sin[..., None, :], cos[..., None, :]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([turned.flatten(-2), t[..., 4:]], -1)


for variant, tables in {"shared": trig_tables(3, 4), "by sample": random(2, 2, 3, 2)}.items():
    heads = random(2, 3, 2, 6)
    CASES.append(
        Case(
            f"rotary_pos_embed:{variant}",
            (heads, *tables),
            _rotated,
            lambda *ts: rotary_pos_embed(*ts, 4),
            grads=A,
            bad=((ValueError, CUBE, *tables), (ValueError, heads[:, :2], *tables)),
        )
    )
