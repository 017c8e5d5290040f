"""Cases of slices, gathers, scatters and losses."""

import operator

import numpy as np
import popxl
import torch
import torch.nn.functional as F
from core_op_cases import (
    CUBE,
    HALF,
    LARGE,
    POSITIVE,
    ROW,
    A,
    Case,
    N,
    U,
    X,
    Y,
    given,
    ints,
)
from core_programs import random
from popart import popart_exception as PE
from popxl import ops

PLACES = ints(2, 0, 2)
PROBS = np.exp(CUBE) / np.exp(CUBE).sum(-1, keepdims=True)
LABELS = ints([3, 0, 1], [1, 1, 2])

CASES = [
    given("slice", (CUBE,), lambda t: t[1:, :, :-1], [1, None], [9, -1], None, [0, 2], grads=A),
    given("slice:backwards", (X,), lambda t: t[:, [2, 1]], 2, 0, -1, 1, grads=A),
    Case(
        "slice:int",
        (CUBE,),
        lambda t: t[1, -2],
        lambda t: t[1, -2],
        A,
        bad=((ValueError, ROW), (ValueError, CUBE[:1])),
    ),
    Case("slice:steps", (X,), lambda t: t[::2][:, [3, 0]], lambda t: t[::2, ::-3], A),
    Case("gather:list", (X,), lambda t: t[[2, 0, 2]], lambda t: t[[2, 0, 2]], A),
    Case("where:mask", (X, Y > 0), torch.mul, operator.getitem, A),
    given(
        "gather",
        (CUBE, ints([2, 0], [2, 1])),
        lambda t, i: t[:, i],
        1,
        grads=A,
        bad=((PE, CUBE, ROW),),
    ),
    given(
        "gather:outside",
        (X, ints(-1, 1, 3)),
        lambda t, i: t[1] * (i == 1)[:, None],
        options={"zero_OOR": True},
        grads=A,
    ),
    Case("gather:uint32", (U, ints(2, 0, dtype=np.uint32)), operator.getitem),
    given(
        "scatter",
        (X, ints([3], [0], [1]), Y[:, :1]),
        lambda t, i, v: t.scatter(1, i.long(), v),
        1,
        grads=(0, 2),
        bad=((PE, X, N, Y),),
    ),
    given(
        "dynamic_slice",
        (CUBE, ints(1, 2)),
        lambda t, i: t[1:, :, 2:],
        [0, 2],
        [1, 2],
        False,
        grads=A,
        bad=((PE, CUBE, ints(1)),),
    ),
    given(
        "dynamic_update",
        (X, ints(1), Y[:2]),
        lambda t, i, u: torch.cat([t[:1], u]),
        [0],
        [2],
        False,
        grads=(0, 2),
        bad=((PE, X, ints(1), Y),),
    ),
    given(
        "dynamic_update_",
        (X, ints(0), Y[:2]),
        lambda t, i, u: torch.cat([u, t[2:]]),
        [0],
        [2],
        False,
        writes=True,
    ),
    Case("gather:array", (X,), lambda t: t[[[1], [0]],], lambda t: t[np.array([[1], [0]])], A),
    Case("gather:scalar", (X, np.int32(2)), operator.getitem, grads=A),
    Case(
        "gather:undefined outside",
        (ROW, ints(-1, 1, 4)),
        lambda t, i: t[1].where(i == 1, torch.nan),
    ),
    given("tied_gather", (X, PLACES), lambda t, i: t[:, i], 1, 0.5, grads=A),
    Case("groupedgather:one group", (X, PLACES), operator.getitem, grads=A),
    given(
        "groupedgather",
        (CUBE, LABELS),
        lambda t, i: torch.stack([t[0][:, i[0]], t[1][:, i[1]]]),
        2,
        2,
        grads=A,
        bad=((PE, CUBE, PLACES),),
    ),
    Case(
        "scatter:spare values",
        (X, ints([2, 0]), Y),
        lambda t, i, v: t.index_put((i[0], torch.arange(2)), v[0, :2]),
        grads=(0, 2),
        bad=((PE, X, ints([0] * 5), random(1, 5)),),
    ),
    Case(
        "topk:values",
        (CUBE,),
        lambda t: t.sort(1, descending=True).values[:, :2],
        lambda t: ops.topk(t, 2, 1, True, True)[0],
        A,
        bad=((PE, X[:, :1]),),
    ),
    Case(
        "topk:indices",
        (X,),
        lambda t: t.argsort(-1)[:, :3].int(),
        lambda t: ops.topk(t, 3, -1, False, True)[1],
    ),
]

for axis in (0, 1, -1):
    CASES.append(
        Case(
            f"onehot:axis {axis}",
            (LABELS, HALF[0, :2]),
            lambda t, v, axis=axis: v[F.one_hot(t.long(), 4)[..., :3].movedim(-1, axis)],
            lambda t, v, axis=axis: ops.onehot(t, popxl.constant([3]), v, axis),
            grads=(1,),
            bad=((PE, X, ROW[:2]), (PE, LABELS, ROW)),
        )
    )


def _by_rows(combine, empty):
    """Rows 0 and 2 of the data go to row 2, and row 1 to row 0, of four."""

    def reference(data, _, start=None):
        rows = [[data[1]], [], [data[0], data[2]], []]
        if start is not None:
            rows = [[first, *row] for first, row in zip(start, rows)]
        nothing = torch.full_like(data[0], empty)
        return torch.stack([combine(torch.stack(row), 0) if row else nothing for row in rows])

    return reference


for how, combine, empty in [
    (ops.ScatterReduction.Sum, torch.sum, 0),
    (ops.ScatterReduction.Max, torch.amax, 0),
    (ops.ScatterReduction.Min, torch.amin, 0),
    (ops.ScatterReduction.Mul, torch.prod, 1),
]:
    CASES += [
        given(
            f"scatter_reduce:{how.name}",
            (X, PLACES),
            _by_rows(combine, empty),
            how,
            options={"axis_size": 4},
            grads=A,
            bad=((PE, X, N), (PE, X, X)),
        ),
        Case(
            f"scatter_reduce:{how.name} onto values",
            (X, PLACES, random(4, 4)),
            _by_rows(combine, empty),
            lambda data, indices, start, how=how: ops.scatter_reduce(data, indices, how, start),
            grads=(0, 2),
            bad=((PE, X, PLACES, Y.T),),
        ),
    ]
CASES += [
    given("scatter_reduce:none", (N, ints(3, 2, 1, 0)), lambda t, i: t.flip(0), "none"),
    given(
        "scatter_reduce:int", (LARGE, ints(0, 0)), lambda t, i: torch.tensor([-2, 0]).int(), "sum"
    ),
    given(
        "grouped_scatter_reduce",
        (CUBE, LABELS),
        lambda t, i: F.one_hot(i.long(), 5).float().transpose(1, 2) @ t,
        *("sum", None, 1, 5, 2),
        grads=A,
        bad=((PE, CUBE, PLACES),),
    ),
]


def _nll(log_probs, labels, ignored, reduction):
    rows = log_probs.movedim(-1, 1)
    return F.nll_loss(rows, labels.long(), ignore_index=ignored or -100, reduction=reduction)


def _softmax_gradient(probs, labels, *options):
    logits = probs.log().requires_grad_()
    return torch.autograd.grad(3 * _nll(logits.log_softmax(-1), labels, *options).sum(), logits)[0]


for options in [(None, "mean"), (1, "mean"), (1, "sum"), (1, "none")]:
    CASES += [
        given(
            f"nll_loss:{options}",
            (PROBS, LABELS),
            lambda p, labels, o=options: _nll(p.log(), labels, *o),
            *options,
            grads=A,
            bad=((PE, PROBS, PLACES), (PE, PROBS, PROBS[..., 0]), (PE, LABELS, LABELS[:, 0])),
        ),
        Case(
            f"nll_loss_with_softmax_grad:loss of flat rows {options}",
            (PROBS.reshape(6, 4), LABELS),
            lambda p, labels, o=options: _nll(p.view(2, 3, 4).log(), labels, *o),
            lambda *ts, o=options: ops.nll_loss_with_softmax_grad(*ts, 3, *o)[0],
            bad=((PE, PROBS, LABELS[0]),),
        ),
        Case(
            f"nll_loss_with_softmax_grad:gradient for flat labels {options}",
            (PROBS, LABELS.ravel()),
            lambda p, labels, o=options: _softmax_gradient(p, labels.view(2, 3), *o),
            lambda *ts, o=options: ops.nll_loss_with_softmax_grad(*ts, 3, *o)[1],
        ),
        Case(
            f"nll_loss_with_softmax_grad:loss {options}",
            (PROBS, LABELS),
            lambda p, labels, o=options: _nll(p.log(), labels, *o),
            lambda *ts, o=options: ops.nll_loss_with_softmax_grad(*ts, 3, *o)[0],
        ),
        Case(
            f"nll_loss_with_softmax_grad:gradient {options}",
            (PROBS, LABELS, np.float32(3)),
            lambda p, labels, _, o=options: _softmax_gradient(p, labels, *o),
            lambda *ts, o=options: ops.nll_loss_with_softmax_grad(*ts, *o)[1],
        ),
    ]
CASES += [
    given(
        "nll_loss:logarithms",
        (HALF, ints(3, -100, 0)),
        lambda t, labels: _nll(t, labels, None, "mean"),
        *(-100, "mean", True),
        grads=A,
    ),
    given("nll_loss:all ignored", (X * 0, ints(1, 1, 1)), lambda t, _: t.sum() * 0, 1, grads=A),
    Case(
        "nll_loss:labels keep their shape",
        (PROBS, LABELS),
        lambda p, labels: _nll(p.log(), labels, None, "mean"),
        bad=((PE, PROBS, LABELS.ravel()), (PE, PROBS.reshape(6, 4), LABELS)),
    ),
    Case("nll_loss:undefined outside", (POSITIVE, ints(0, 4, 1)), lambda t, _: t.sum() * np.nan),
]
