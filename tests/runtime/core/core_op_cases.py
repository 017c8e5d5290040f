"""One record for each use of an op: its inputs, a PyTorch reference, and what it refuses."""

import operator
from dataclasses import dataclass
from typing import Callable

import numpy as np
import popxl
import torch
import torch.nn.functional as F
from core_programs import random
from popart import popart_exception as PE
from popxl import ops
from popxl.ops import collectives, var_updates
from popxl_addons.ops import replicated_all_reduce_TP as tp
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed, trig_tables


@dataclass
class Case:
    name: str  # the op's, then any variant after a colon
    inputs: tuple
    reference: Callable  # on PyTorch tensors, in which uint32 is int64
    op: Callable = None  # by default, the op of that name
    grads: tuple = ()  # the inputs that a gradient reaches
    blocked: bool = False  # whether asking for the first input's gradient is an error
    writes: bool = False  # whether the first input becomes the result
    bad: tuple = ()  # each is an exception, and the inputs that raise it
    replicas: int = 1  # above 1, inputs and results have a leading axis of replicas

    def __post_init__(self):
        self.op = self.op or op_named(self.name.split(":")[0])
        self.blocked |= self.writes


def op_named(name):
    return next(getattr(m, name) for m in (ops, var_updates, collectives) if hasattr(m, name))


def given(name, inputs, reference, *args, options=None, **fields):
    """A case whose op takes `args` and `options` after its tensors."""
    op = op_named(name.split(":")[0])
    return Case(name, inputs, reference, lambda *ts: op(*ts, *args, **options or {}), **fields)


def ints(*values, dtype=np.int32):
    return np.array(values, dtype)


def same(t):
    return t


X, Y, ROW, CUBE = random(3, 4), random(3, 4, seed=1), random(4), random(2, 3, 4)
POSITIVE, HALF, SCALAR = abs(X) + 0.5, X.astype(np.float16), np.float32(0.7)
N, M, LARGE = ints(7, -7, 0, 9), ints(2, 2, -3, -4), ints(2**24 + 1, -(2**24) - 3)
U, V = ints(2**32 - 1, 0, 2**31, dtype=np.uint32), ints(2, 1, 2**31 + 1, dtype=np.uint32)
ODD = np.array([1, np.inf, -np.inf, np.nan], np.float32)
SPREAD = random(4, 2, 3)  # over four replicas
A, B, ABC = (0,), (0, 1), (0, 1, 2)
MIXED = ((PE, X, HALF), (PE, X, random(3)))

CASES = []

for name, reference in {
    "abs": torch.abs,
    "ceil": torch.ceil,
    "floor": torch.floor,
    "sign": torch.sign,
    "negate": torch.neg,
    "identity": same,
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
for name, reference in {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
    "sumsquare": lambda t, *over: (t * t).sum(*over),
}.items():
    CASES += [
        Case(name, (CUBE,), lambda t, f=reference: f(t, ABC), grads=A),
        given(f"{name}:last", (CUBE,), lambda t, f=reference: f(t, -1), -1, grads=A),
        given(
            f"{name}:kept",
            (CUBE,),
            lambda t, f=reference: f(t, (0, 2), True),
            [0, 2],
            True,
            grads=A,
            bad=((ValueError, X),),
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
    # Shapes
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
    # Indexing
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
    # Reductions and products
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
    # Updates
    Case("accumulate_", (X, HALF), torch.add, writes=True, bad=((PE, X, ROW), (PE, ROW, N))),
    Case("accumulate_:factor", (X, Y, SCALAR), lambda t, x, f: t + f * x, writes=True),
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


def _with_gradient(value, source):
    """`value`, through which a gradient flows as it would through `source`."""
    return value.detach() + (source - source.detach())


def _add_collectives(stride, size, peers):
    """`peers` lists the members of each replica's group."""

    def own(t):
        return torch.stack([t[r].chunk(size)[group.index(r)] for r, group in enumerate(peers)])

    def gathered(t):  # the gradient of a replica's input is its own part of its own result's
        rows = [[t[p] if p == r else t[p].detach() for p in group] for r, group in enumerate(peers)]
        return torch.stack([torch.stack(row) for row in rows])

    def add(name, reference, op=None, data=SPREAD, options=None, **fields):
        def grouped(t):
            group = popxl.gir().replica_grouping(stride, size)
            return (op or op_named(name.split(":")[0]))(t, group=group, **options or {})

        label = f"{name}:{size} with stride {stride}"
        CASES.append(Case(label, (data,), reference, grouped, replicas=4, **fields))

    def members(t):
        return t[torch.tensor(peers)]

    def total(t):
        return members(t).sum(1)

    def sliced(t):  # its gradient is gathered
        summed = own(total(t))
        return _with_gradient(own(t), summed).squeeze(1)

    for how, reference in {
        "add": total,
        "mean": lambda t: total(t) / size,
        "mul": lambda t: total(t) / size,
        "min": lambda t: members(t).amin(1),
        "max": lambda t: members(t).amax(1),
        "square_add": lambda t: total(t * t),
    }.items():
        add(f"replicated_all_reduce:{how}", reference, options={"op": how}, blocked=True)
    for how, test in {"and": torch.all, "or": torch.any}.items():
        logic = {"data": SPREAD > 0, "options": {"op": how}}
        add(f"replicated_all_reduce:{how}", lambda t, f=test: f(members(t), 1), **logic)
    padding = (0, -6 % size)
    add("replicated_all_reduce_", total, writes=True)
    add(
        "replicated_reduce_scatter",
        lambda t: own(F.pad(total(t).flatten(1), padding)),
        blocked=True,
    )
    add("replica_sharded_slice", lambda t: own(F.pad(t.flatten(1), padding)))
    add("replicated_slice", sliced, data=random(4, 4, 3), grads=A)
    add("replicated_all_gather", lambda t: gathered(t).flatten(1, 2), grads=A)
    add("replicated_all_gather:new", gathered, options={"output_shape": "new_axis"}, grads=A)
    add(
        "replicated_all_gather:inner",
        lambda t: gathered(t).transpose(1, 2).flatten(2),
        options={"axis": 1},
        grads=A,
    )
    for name, reference in {
        "replicated_all_reduce": total,
        "replicated_all_reduce_identical_inputs": lambda t: _with_gradient(t, total(t)),
        "replicated_all_reduce_identical_grad_inputs": lambda t: _with_gradient(total(t), t),
    }.items():
        add(f"TP:{name}", reference, getattr(tp, name), grads=A)


_add_collectives(1, 4, [[0, 1, 2, 3]] * 4)
_add_collectives(2, 2, [[0, 2], [1, 3]] * 2)
_add_collectives(1, 1, [[0], [1], [2], [3]])

#: These take graphs, buffers, streams or seeds, and have tests of their own.
TESTED_APART = {
    *("CallSiteInfo", "call", "call_with_info", "conditional", "repeat", "remote_code_load"),
    *("host_load", "host_store", "remote_load", "remote_load_", "remote_store"),
    *("dropout", "random_normal", "random_uniform", "split_random_seed"),
}
