"""A small language of programs, with one interpreter that records PopXL and one in NumPy.

Every tensor is a square of small whole numbers, so that all arithmetic is exact. In NumPy it has
a leading axis of replicas, and views and in-place writes are NumPy's own.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import popxl
from core_programs import store
from popxl import TensorByRef, ops
from popxl.ops import collectives, var_updates

REPLICAS, TRANSFERS, SIDE, ENTRIES = 4, 3, 4, 2
SHAPE = (SIDE, SIDE)
#: By stride and size.
GROUPS = {(1, 4): [0, 0, 0, 0], (1, 2): [0, 0, 1, 1], (2, 2): [0, 1, 0, 1], (1, 1): [0, 1, 2, 3]}
EVERY = np.arange(REPLICAS)
WEIGHTS = 2  # the buffer that only products read, so that it can be packed


class Statement(NamedTuple):
    name: str
    a: int = 0  # operands, counted back from the newest tensor
    b: int = 0
    n: int = 0  # chooses a slot, a grouping or a count
    body: tuple = ()
    otherwise: tuple = ()


def _flip(t):
    return t.swapaxes(1, 2)


def _set(t, value):
    t[...] = value
    return t


def _with_row(t, source):
    t[:, 1] = source[:, 0]
    return t


def _affine(t, bias):
    return t % 2 @ t + bias


def _kept_product(a, b):
    product = b @ (a % 2)
    var_updates.accumulate_(a, product)
    return product


def _spread_row(a, b):
    """The gradient of a sum, in which every row has one address."""
    graph = popxl.gir().create_graph(ops.sum, a, 0)
    return ops.call(popxl.transforms.autodiff(graph).graph, (-b)[0])[0]


def _update_row(update):
    return lambda a, b: update(a, popxl.constant([1]), b[:1], [0], [1], False)


def _add_through_halves(a, b):
    ops.add_(ops.concat_([ops.slice_(a, 0, 2), ops.slice_(b, 2)]), -a.T)
    return a


def _added_through_halves(a, b):
    total = np.concatenate([a[:, :2], b[:, 2:]], 1) - _flip(a)
    a[:, :2], b[:, 2:] = total[:, :2], total[:, 2:]
    return a


#: What each does to its two operands: in PopXL, and in NumPy.
LOCAL = {
    "add": (lambda a, b: a + b, np.add),
    "add_": (ops.add_, lambda a, b: _set(a, a + b)),
    "accumulate_": (var_updates.accumulate_, lambda a, b: _set(a, a + b)),
    "assign_": (var_updates.copy_var_update_, lambda a, b: _set(a, b.copy())),
    "negate_": (lambda a, b: var_updates.accumulator_scale_(a, -1), lambda a, b: _set(a, -a)),
    "zero_": (lambda a, b: var_updates.accumulator_zero_(a), lambda a, b: _set(a, 0)),
    "flat_": (
        lambda a, b: var_updates.accumulate_(a.flatten_(), b.flatten()).reshape_(SHAPE),
        lambda a, b: _set(a, a + b),
    ),
    "row": (_update_row(ops.dynamic_update), lambda a, b: _with_row(a.copy(), b)),
    "row_": (_update_row(ops.dynamic_update_), _with_row),
    "identity": (lambda a, b: ops.identity(a), lambda a, b: a.copy()),
    "cast": (lambda a, b: ops.cast(a, a.dtype), lambda a, b: a.copy()),
    "T": (lambda a, b: a.T, lambda a, b: _flip(a).copy()),
    "T_": (lambda a, b: a.T_, lambda a, b: _flip(a)),
    "reversed_": (lambda a, b: ops.slice_(a, step=-1, axis=0), lambda a, b: a[:, ::-1]),
    "halves_": (_add_through_halves, _added_through_halves),
    "maximum": (ops.maximum, np.maximum),
    "detach_": (lambda a, b: a.detach_(), lambda a, b: a),
    "half": (lambda a, b: ops.split(ops.concat([a, b]), 2)[1], lambda a, b: b.copy()),
    "zeros": (lambda a, b: ops.init(SHAPE, a.dtype), lambda a, b: 0 * a),
    "twos": (
        lambda a, b: ops.identity(popxl.constant(np.broadcast_to(2, SHAPE), a.dtype)),
        lambda a, b: 0 * a + 2,
    ),
    "affine": (lambda a, b: _affine(a, b[0]), lambda a, b: np.fmod(a, 2) @ a + b[:, :1]),
    "affine_by_column": (
        lambda a, b: _affine(a, b.T[0]),
        lambda a, b: np.fmod(a, 2) @ a + _flip(b)[:, :1],
    ),
    "spread": (_spread_row, lambda a, b: -b[:, :1].repeat(SIDE, 1)),
    "kept_product_": (_kept_product, lambda a, b: -a + _set(a, a + b @ np.fmod(a, 2))),
    "product_": (
        lambda a, b: var_updates.accumulate_(a, b @ (a % 2)),
        lambda a, b: _set(a, a + b @ np.fmod(a, 2)),
    ),
}
TRANSFER = [
    "load",
    "load_",
    "store",
    "update",
    "move",
    "swap",
    "step",
    "project",
    "feed",
    "observe",
]
COLLECTIVE = ["all_reduce", "all_reduce_", "regather"]
NESTED = ["call", "repeat", "conditional"]


def group_of(s):
    return list(GROUPS)[s.n % len(GROUPS)]


def sharing_a_branch(s, collective=COLLECTIVE):
    """The least grouping within which replicas must agree, for the collectives inside `s`."""
    inner = (*s.body, *s.otherwise)
    used = {group_of(t) for t in inner if t.name in collective}
    used = (used | {sharing_a_branch(t, collective) for t in inner}) - {(1, 1)}
    return (1, 1) if not used else used.pop() if len(used) == 1 else (1, REPLICAS)


def peers_in(group):
    groups = np.array(GROUPS[group])
    return [np.flatnonzero(groups == own) for own in groups]


def _pick(scope, back):
    return scope[-1 - back % len(scope)]


class _Interpreter:
    def block(self, statements, scope, offset):
        """`offset` is an integer known only at run time. Returns the two newest tensors."""
        for s in statements:
            a, b = _pick(scope, s.a), _pick(scope, s.b)
            if s.name in LOCAL:
                scope.append(LOCAL[s.name][self.side](a, b))
            else:
                scope.extend(getattr(self, s.name)(s, a, b, offset) or ())
        return scope[-1], scope[-2]

    def slot(self, s, offset):
        return self.buffers[s.n % 2], [0, offset, 1][s.n // 2 % 3]

    def update(self, s, a, b, offset):
        (loaded,) = self.load(s, a, b, offset)
        LOCAL["accumulate_"][self.side](loaded, a)
        self.store(s, loaded, b, offset)
        return [loaded] if s.b % 2 else []

    def move(self, s, a, b, offset):
        """Store what was loaded, perhaps updated, in another slot, and perhaps refill the first."""
        (loaded,) = self.load(s, a, b, offset)
        if s.b % 2:
            LOCAL["accumulate_"][self.side](loaded, a)
        self.store(s._replace(n=s.n + s.b + 1), loaded, b, offset)
        if s.a % 2:
            self.store(s, b, b, offset)

    def swap(self, s, a, b, offset):
        """Update a slot's content only after it has been replaced."""
        (loaded,) = self.load(s, a, b, offset)
        self.store(s, loaded if s.b % 2 else a, b, offset)
        return [LOCAL["accumulate_"][self.side](loaded, b)]

    def load_(self, s, a, b, offset):
        return [LOCAL["assign_"][self.side](a, *self.load(s, a, b, offset))]


class Recorder(_Interpreter):
    side = 0

    def __init__(self, statements, state, dtype):
        """`state` is a grouping and its data for two variables, the offset and every slot."""
        self.ir = popxl.Ir(replication=REPLICAS)
        self.ir.num_host_transfers = TRANSFERS
        self.observed = {}
        with self.ir.main_graph, popxl.in_sequence():
            self.data = popxl.h2d_stream(SHAPE, dtype)
            self.flags = popxl.h2d_stream((), popxl.bool)
            self.buffers = [popxl.remote_buffer(SHAPE, dtype, ENTRIES) for _ in range(WEIGHTS + 1)]
            self.variables = []
            for place, (group, rows) in enumerate(state):
                data = rows if len(rows) > 1 else rows[0]
                options = {
                    "dtype": popxl.int32 if place == 2 else dtype,
                    "replica_grouping": self.ir.replica_grouping(*group),
                    "retrieval_mode": "all_replicas",
                }
                buffer, entry = divmod(place - 3, ENTRIES)
                self.variables.append(
                    popxl.variable(data, **options)
                    if place < 3
                    else popxl.remote_variable(data, self.buffers[buffer], entry, **options)
                )
            self.block(statements, self.variables[:2], self.variables[2])
            for variable in self.variables[:3]:
                ops.identity(variable)  # or the SDK would discard it

    def group(self, s):
        return self.ir.replica_grouping(*group_of(s))

    def load(self, s, a, b, offset):
        return [ops.remote_load(*self.slot(s, offset))]

    def store(self, s, a, b, offset):
        ops.remote_store(*self.slot(s, offset), a)

    def step(self, s, a, b, offset):
        ops.increment_mod_(offset, 1, ENTRIES)

    def project(self, s, a, b, offset):
        weight, bias = ops.remote_load(self.buffers[WEIGHTS], offset), b.T[0]
        return [a @ (weight.T if s.n % 2 else weight) + bias]

    def feed(self, s, a, b, offset):
        return [ops.host_load(self.data)]

    def observe(self, s, a, b, offset):
        if s in self.observed:
            ops.host_store(self.observed[s], a)
        else:
            self.observed[s] = store(a)

    def all_reduce(self, s, a, b, offset):
        return [collectives.replicated_all_reduce(a, group=self.group(s))]

    def all_reduce_(self, s, a, b, offset):
        return [collectives.replicated_all_reduce_(a, group=self.group(s))]

    def regather(self, s, a, b, offset):
        shard = collectives.replica_sharded_slice(a, self.group(s))
        var_updates.accumulator_scale_(shard, -1)
        return [collectives.replicated_all_gather(shard, group=self.group(s))]

    def looped(self, s, a, b, offset):
        def body(x, y, fixed, shared: TensorByRef, offset: TensorByRef):
            if s.b % 2:
                var_updates.accumulate_(y, x)
            return self.block(s.body, [shared, y, x, ops.identity(fixed)], offset)

        arguments = [*map(ops.identity, (a, b, b)), a, offset]
        return self.ir.create_graph(body, *arguments), arguments

    def call(self, s, *operands):
        return ops.call(*self.looped(s, *operands))

    def repeat(self, s, *operands):
        graph, arguments = self.looped(s, *operands)
        return ops.repeat(graph, s.n % 4, arguments)

    def conditional(self, s, *operands):
        def branch(x, y, offset, statements):
            return self.block(statements, [y, x], offset)

        branches = [self.ir.create_graph(branch, *operands, body) for body in (s.body, s.otherwise)]
        own = operands[2] if s.a % 2 else ops.cast(ops.host_load(self.flags), popxl.int32)
        group = self.ir.replica_grouping(*sharing_a_branch(s))
        condition = ops.cast(collectives.replicated_all_reduce(own, "max", group), popxl.bool)
        return ops.conditional(condition, *branches, operands, operands)


class Reference(_Interpreter):
    side = 1

    def __init__(self, statements, state):
        self.statements, self.largest = statements, 0
        arrays = [rows[GROUPS[group]].astype(float) for group, rows in state]
        self.resident, self.offset = arrays[:2], arrays[2].astype(int)
        self.buffers = np.reshape(arrays[3:], (-1, ENTRIES, REPLICAS, *SHAPE))

    @property
    def variables(self):
        return [*self.resident, self.offset, *self.buffers.reshape(-1, REPLICAS, *SHAPE)]

    def run(self, data, flags):
        """What each `observe` saw on each replica, in order."""
        self.streams, self.observed = {"data": data, "flags": flags}, defaultdict(list)
        self.cursors = {name: np.zeros(REPLICAS, int) for name in self.streams}
        self.active = EVERY  # the others go through a branch too, but leave no trace
        self.block(self.statements, list(self.resident), self.offset)
        return self.observed

    def block(self, statements, scope, offset):
        for s in statements:
            super().block([s], scope, offset)
            self.largest = max(self.largest, *(abs(t).max() for t in (*scope, self.buffers)))
        return scope[-1].copy(), scope[-2].copy()

    def peers(self, s):
        return peers_in(group_of(s))

    def next_in(self, name):
        rows = self.streams[name][self.cursors[name] % TRANSFERS, EVERY]
        self.cursors[name][self.active] += 1
        return rows

    def load(self, s, a, b, offset):
        buffer, entry = self.slot(s, offset)
        return [buffer[entry, EVERY]]

    def store(self, s, a, b, offset):
        buffer, entry = self.slot(s, offset)
        buffer[np.broadcast_to(entry, REPLICAS)[self.active], self.active] = a[self.active]

    def step(self, s, a, b, offset):
        offset[...] = (offset + 1) % ENTRIES

    def project(self, s, a, b, offset):
        weight = self.buffers[WEIGHTS][offset, EVERY]
        return [a @ (_flip(weight) if s.n % 2 else weight) + _flip(b)[:, :1]]

    def feed(self, s, a, b, offset):
        return [self.next_in("data").astype(float)]

    def observe(self, s, a, b, offset):
        for replica in self.active:
            self.observed[s, replica].append(a[replica].copy())

    def all_reduce(self, s, a, b, offset):
        return [np.stack([a[peers].sum(0) for peers in self.peers(s)])]

    def all_reduce_(self, s, a, b, offset):
        return [_set(a, *self.all_reduce(s, a, b, offset))]

    def regather(self, s, a, b, offset):
        def gathered(peers):
            return np.concatenate([np.split(a[r], len(peers))[p] for p, r in enumerate(peers)])

        return [-np.stack([gathered(peers) for peers in self.peers(s)])]

    def call(self, s, *operands):
        return self.repeat(s._replace(n=1), *operands)

    def repeat(self, s, a, b, offset):
        x, y, fixed = a.copy(), b.copy(), b.copy()
        for _ in range(s.n % 4):
            y += x * (s.b % 2)
            x, y = self.block(s.body, [a, y, x, fixed.copy()], offset)
        return x, y

    def conditional(self, s, a, b, offset):
        own = offset if s.a % 2 else self.next_in("flags")
        chosen = np.array([own[peers].any() for peers in peers_in(sharing_a_branch(s))])
        outer, results = self.active, []
        for statements, taken in ((s.body, chosen), (s.otherwise, ~chosen)):
            self.active = outer[taken[outer]]
            results.append(self.block(statements, [b.copy(), a.copy()], offset.copy()))
        self.active = outer
        return [np.where(chosen[:, None, None], *pair) for pair in zip(*results)]
