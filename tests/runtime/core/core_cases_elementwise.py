"""Cases of arithmetic, activations, comparisons and casts."""

import operator

import numpy as np
import popxl
import torch
from core_op_cases import (
    ABC,
    CUBE,
    HALF,
    LARGE,
    MIXED,
    ODD,
    POSITIVE,
    ROW,
    SCALAR,
    A,
    B,
    Case,
    M,
    N,
    U,
    V,
    X,
    Y,
    given,
    ints,
    same,
)
from popart import popart_exception as PE
from popxl import ops

CASES = []

for name, reference in {
    "abs": torch.abs,
    "ceil": torch.ceil,
    "floor": torch.floor,
    "sign": torch.sign,
    "negate": torch.neg,
    "identity": same,
    "rename": same,
    "io_tile_copy": same,
    "relu": torch.relu,
    "flatten": torch.flatten,
    "transpose": lambda t: t.T,
}.items():
    CASES += [Case(name, (X,), reference, grads=A), Case(f"{name}:half", (HALF,), reference)]
for name, reference, data in [
    ("cos", torch.cos, X),
    ("sin", torch.sin, X),
    ("tanh", torch.tanh, X),
    ("exp", torch.exp, X),
    ("log", torch.log, POSITIVE),
    ("log2", torch.log2, POSITIVE),
    ("swish", lambda t: t * t.sigmoid(), X),
    ("geluerf", lambda t: t * (1 + (t / 2**0.5).erf()) / 2, X),
    ("gelu", lambda t: t * (1 + ((2 / np.pi) ** 0.5 * (t + 0.044715 * t**3)).tanh()) / 2, X),
]:
    CASES += [
        Case(name, (data,), reference, grads=A, bad=((PE, N),)),
        Case(f"{name}:half", (data.astype(np.float16),), reference, grads=A),
    ]
    if hasattr(ops, f"{name}_"):
        CASES += [Case(f"{name}_", (data,), reference, writes=True)]
for name, symbol, reference in [
    ("add", operator.add, torch.add),
    ("sub", operator.sub, torch.sub),
    ("mul", operator.mul, torch.mul),
    ("div", operator.truediv, torch.div),
    ("fmod", operator.mod, torch.fmod),
]:
    CASES += [
        Case(name, (CUBE, ROW), reference, grads=B, bad=MIXED),
        Case(f"{name}:operator", (X, Y), reference, symbol, grads=B),
        Case(f"{name}:number", (X,), lambda t, f=reference: f(t, 2), lambda t, f=symbol: f(t, 2)),
        Case(
            f"{name}:array on the left",
            (X,),
            lambda t, f=reference: f(torch.tensor(Y), t),
            lambda t, f=symbol: f(Y.astype(float), t),
            grads=A,
        ),
    ]

CASES += [
    Case("sqrt", (POSITIVE,), torch.sqrt, grads=A),
    Case("sqrt:int", (ints(9, 17),), lambda t: t.sqrt().int(), lambda t: ops.sqrt(t) * 3 / 3),
    Case("relu_", (X,), torch.relu, writes=True),
    Case("add_", (X, ROW), torch.add, writes=True, bad=((ValueError, ROW, X), *MIXED)),
    Case("add_:operator", (X, Y), torch.add, operator.iadd, writes=True),
    Case("sub:rebinds", (X, Y), torch.sub, operator.isub),
    Case("add:uint32", (U, V), lambda a, b: (a + b) % 2**32),
    Case("sub:uint32", (U, V), lambda a, b: (a - b) % 2**32),
    Case("mul:uint32", (U, V), lambda a, b: (a * b) % 2**32),
    Case(
        "greater:wrapped",
        (U, V),
        lambda a, b: (a + b) % 2**32 > b,
        lambda a, b: ops.greater(a + b, b),
    ),
    Case("div:int", (N, M), lambda a, b: (a / b).int()),
    Case("fmod:int", (N, M), torch.fmod),
    Case("mul:int by a half", (N,), lambda t: t * 0, lambda t: t * 0.5),
    Case("negate:operator", (X,), torch.neg, operator.neg, grads=A),
    Case("pow", (POSITIVE, Y), torch.pow, grads=B),
    Case("pow:operator", (X,), torch.square, lambda t: t**2.0, A, bad=((PE, HALF), (PE, N))),
    Case("maximum", (X, Y, ROW), lambda a, b, c: a.maximum(b).maximum(c), grads=ABC),
    given("clip", (X,), lambda t: t.clamp(-0.5, 0.2), -0.5, 0.2, grads=A),
    given("clamp", (X,), lambda t: t.clamp(-0.5, 0.2), options={"max": 0.2, "min": -0.5}, grads=A),
    given("clip:int", (LARGE,), lambda t: t.clamp(min=0), 0),
    Case("equal", (N, ints(7)), torch.eq, bad=MIXED),
    Case("greater", (X, ROW), torch.gt, blocked=True),
    Case("isfinite", (ODD,), torch.isfinite),
    Case("isinf", (ODD,), torch.isinf),
    Case("isnan", (ODD,), torch.isnan),
    Case("logical_and", (N, ROW), torch.logical_and, operator.and_),
    Case("logical_or", (N, N > 99), torch.logical_or, operator.or_),
    Case("logical_not", (N,), torch.logical_not, operator.invert),
    Case("where", (N, X, SCALAR), lambda c, a, b: a.where(c != 0, b), grads=(1, 2)),
    given("cast", (X,), lambda t: t.half(), popxl.float16, grads=A),
    given("cast:truncates", (X * 3,), lambda t: t.int(), popxl.int32),
    given("cast:from int", (N,), lambda t: t.float(), popxl.float32, blocked=True),
    given("cast:to uint32", (N,), lambda t: t.long() % 2**32, popxl.uint32),
    Case("detach", (X,), same, blocked=True),
    Case("detach_", (X,), same, blocked=True),
    given("increment_mod", (abs(LARGE),), lambda t: (t + 2) % 7, 2.0, 7),
    given("increment_mod_", (U,), lambda t: (t + 1) % 5, 1, 5, writes=True),
    given(
        "scaled_add", (X, Y), lambda x, y: 2 * x - y / 2, 2, -0.5, blocked=True, bad=((PE, ROW, X),)
    ),
    Case("scaled_add_", (HALF, Y, SCALAR), lambda x, y, a: (a * x.float() + y).half(), writes=True),
    Case("maximum:of one", (X,), same, grads=A),
    Case("pow:constant", (HALF,), torch.square, lambda t: t ** popxl.constant(2, t.dtype), A),
    Case("pow:int", (N,), torch.square, lambda t: t**2),
    Case("logical_and:array on the left", (N,), lambda t: t != 0, lambda t: np.ones(4) & t),
    Case("logical_or:number", (N,), lambda t: t != 0, lambda t: 0 | t),
    Case(
        "where:broadcast",
        (N[:3, None], ROW, X[:1]),
        lambda c, a, b: a.where(c != 0, b),
        grads=(1, 2),
    ),
    given("ipu_copy", (X,), same, 1, grads=A),
    Case("ipu_copy:method", (X,), torch.neg, lambda t: (-t).copy_to_ipu(1), A),
    given("print_tensor", (X,), same, None, False, grads=A),
]
