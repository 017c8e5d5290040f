"""Cases of the variable updates and optimiser steps."""

import numpy as np
import torch
from core_op_cases import (
    HALF,
    LARGE,
    ODD,
    POSITIVE,
    ROW,
    SCALAR,
    Case,
    N,
    X,
    Y,
    given,
    ints,
)
from popart import popart_exception as PE
from popxl.ops import var_updates


def _trusted(w, u, r1, r2, lr=1.0, limit=np.inf):
    return w - lr * u * (min(r1**0.5, limit) / r2**0.5 if r1 and r2 and limit else 1)


CASES = [
    Case("accumulate_", (X, HALF), torch.add, writes=True, bad=((PE, X, ROW), (PE, N, ROW))),
    Case("accumulate_:factor", (X, Y, SCALAR), lambda t, x, f: t + f * x, writes=True),
    Case("accumulate_:int update", (ROW, N), torch.add, writes=True),
    Case("accumulate_:int update and factor", (ROW, N, SCALAR), torch.addcmul, writes=True),
    given("accumulate_:int", (LARGE, ints(1, 2)), lambda t, x: t + 2 * x, 2, writes=True),
    given("accumulate_square_", (X, Y), lambda t, x: t + x * x / 2, 0.5, writes=True),
    Case("accumulate_mean_", (X, Y, np.uint32(3)), lambda t, x, s: (3 * t + x) / 4, writes=True),
    given("accumulate_moving_average_", (X, Y), lambda t, x: 0.9 * t + 0.1 * x, 0.9, writes=True),
    Case(
        "accumulate_moving_average_square_",
        (X, Y, SCALAR),
        lambda t, x, f: f * t + (1 - f) * x * x,
        writes=True,
    ),
    Case("accumulator_scale_", (X, SCALAR), torch.mul, writes=True, bad=((PE, X, ROW),)),
    given("accumulator_scale_:zero", (ODD,), torch.zeros_like, 0.0, writes=True),
    Case("accumulator_zero_", (ODD,), torch.zeros_like, writes=True),
    given(
        "sparse_accumulate_",
        (X, Y[:, :3], ints(1, 3, 1)),
        lambda t, x, i: t.index_add(1, i, 2 * x),
        1,
        2.0,
        writes=True,
        bad=((PE, X, Y[:, :2].T, ints(0, 1)),),
    ),
    Case("copy_var_update_", (HALF, Y), lambda t, x: x.half(), writes=True),
    Case("adam_updater", (X, POSITIVE), lambda m, v: m / (v.sqrt() + 1e-7)),
    given(
        "adam_updater:corrected",
        (X, POSITIVE, Y, np.float32(2)),
        lambda m, v, w, step: m / (1 - 0.9**3) / ((v / (1 - 0.99**3)).sqrt() + 0.1) + 0.3 * w,
        *(0.3, 0.9, 0.99, 0.1),
    ),
    Case(
        "accumulate_moving_average_:half factor",
        (X, Y, np.float16(1e-4)),
        lambda t, x, f: f.float() * t + (1 - f.float()) * x,
        writes=True,
    ),
    Case("accumulate_:factor of 0", (X, Y, np.float32(0)), lambda t, *_: t, writes=True),
    Case("adam_updater:first's dtype", (HALF, POSITIVE), lambda m, v: (m / v.sqrt()).half()),
    given(
        "adam_updater:weight's dtype",
        (X, POSITIVE, HALF),
        lambda m, v, w: (m / v.sqrt() + w / 2).half(),
        *(None, 0.5),
    ),
    given("adam_updater:no decay", (X, POSITIVE, HALF), lambda m, v, w: m / v.sqrt(), None, 0.0),
    Case(
        "lamb_updater",
        (X, POSITIVE, Y, np.uint32(0), SCALAR, SCALAR, np.float32(0.5)),
        lambda m, v, w, step, decay, b1, b2: m / (1 - b1) / (v / (1 - b2)).sqrt() + decay * w,
        bad=((PE, X, ROW),),
    ),
    Case(
        "adamax_updater",
        (X, POSITIVE, Y, np.float32(1), SCALAR),
        lambda m, v, w, step, decay: m / (1 - 0.9**2) / (v + 1e-7) + decay * w,
        bad=((ValueError, X, POSITIVE),),
    ),
    given("create_adamupdater", (X, POSITIVE), lambda m, v: m / v.sqrt(), {}, "AdamNoBias"),
    Case(
        "adam_updater:increments the step",
        (np.float32(2), X, POSITIVE),
        lambda step, *_: step + 1,
        lambda step, m, v: (var_updates.adam_updater(m, v, None, step, None, 0.9, 0.9), step)[1],
        writes=True,
    ),
    given(
        "adam_var_update:numbers",
        (X, HALF, np.float32(9), np.float32(4)),
        lambda w, u, r1, r2: w - 0.1 * (2.5 / 2) * u.float(),
        *(0.1, 2.5),
        writes=True,
        bad=((PE, X, ROW, SCALAR, SCALAR),),
    ),
]

for scalars in [
    (9, 4),
    (9, 4, 0.1, 10),
    (9, 4, 0.1, 2),
    (0, 4, 0.1, 2),
    (9, 0, 0.1, 2),
    (9, 4, 0.1, 0),
]:
    inputs = (X, Y, *np.float32(scalars))
    CASES.append(Case(f"adam_var_update:{scalars}", inputs, _trusted, writes=True))
