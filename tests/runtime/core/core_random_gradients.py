"""Random differentiable models, with one interpreter that records PopXL and one in PyTorch.

Every tensor is a square. In PyTorch it has a leading axis of replicas, and autograd differentiates.
"""

import popxl
import torch
import torch.nn.functional as F
from core_random_programs import GROUPS, REPLICAS, SHAPE, SIDE, group_of, peers_in, sharing_a_branch
from popxl import ops
from popxl.ops import collectives
from popxl_addons.ops import replicated_all_reduce_TP as tp

ROWS = [2, 0, 2, 3]
PLACES = [[(row + column) % SIDE for column in range(SIDE)] for row in range(2)]


def _scattered(a, b):
    return a.scatter(1, torch.tensor(PLACES).expand(REPLICAS, -1, -1), b[:, :2])


def _row_replaced(a, b):
    return ops.dynamic_update(a, popxl.constant([1]), b[2:3], [0], [1], False)


def _normalised(a, b):
    return F.layer_norm(a, (SIDE,), eps=0.5) * b[:, :1] + b[:, 1:2]


#: What each makes of its two operands: in PopXL, and in PyTorch. None lets values grow quickly.
SMOOTH = {
    "add": (ops.add, torch.add),
    "sub": (ops.sub, torch.sub),
    "mul": (lambda a, b: a * ops.sin(b), lambda a, b: a * b.sin()),
    "div": (lambda a, b: a / (b * b + 1), lambda a, b: a / (b * b + 1)),
    "affine": (lambda a, b: ops.tanh(a) @ b + b[0], lambda a, b: a.tanh() @ b + b[:, :1]),
    "gelu": (lambda a, b: ops.gelu(a), lambda a, b: F.gelu(a, approximate="tanh")),
    "geluerf": (lambda a, b: ops.geluerf(a), lambda a, b: F.gelu(a)),
    "swish": (lambda a, b: ops.swish(a), lambda a, b: F.silu(a)),
    "softmax": (lambda a, b: ops.softmax(a, 1), lambda a, b: a.softmax(2)),
    "layer_norm": (lambda a, b: ops.layer_norm(a, b[0], b[1], 0.5), _normalised),
    "mean": (lambda a, b: a + ops.mean(b, 1, True), lambda a, b: a + b.mean(2, True)),
    "logsumexp": (lambda a, b: a - ops.logsumexp(b, 0), lambda a, b: a - b.logsumexp(1, True)),
    "cumsum": (lambda a, b: ops.cumsum(a, 1) / 2, lambda a, b: a.cumsum(2) / 2),
    "T": (lambda a, b: a.T, lambda a, b: a.mT),
    "reversed": (lambda a, b: a[::-1], lambda a, b: a.flip(1)),
    "gather": (lambda a, b: a[ROWS], lambda a, b: a[:, ROWS]),
    "scatter": (lambda a, b: ops.scatter(a, popxl.constant(PLACES), b[:2]), _scattered),
    "row": (_row_replaced, lambda a, b: torch.cat([a[:, :1], b[:, 2:3], a[:, 2:]], 1)),
    "halves": (
        lambda a, b: ops.concat([ops.split(a, 2)[1], b.flatten()[:8].reshape((2, SIDE))]),
        lambda a, b: torch.cat([a[:, 2:], b[:, :2]], 1),
    ),
    "where": (
        lambda a, b: ops.where(popxl.constant(torch.eye(SIDE) > 0), a, b),
        lambda a, b: torch.where(torch.eye(SIDE) > 0, a, b),
    ),
    "detach": (lambda a, b: a + b.detach(), lambda a, b: a + b.detach()),
    "view": (lambda a, b: a + b.T_, lambda a, b: a + b.mT.detach()),
}


def _same(t, peers):
    return t


def _nothing(t, peers):
    return torch.zeros_like(t)


def summed(t, peers):
    return torch.stack([t[group].sum(0) for group in peers])


def _regathered(t, peers):
    return torch.stack(
        [torch.cat([t[r].chunk(len(group))[p] for p, r in enumerate(group)]) for group in peers]
    )


def _regather(t, group):
    chunk = collectives.replicated_slice(t.flatten(), 0, group)
    return collectives.replicated_all_gather(chunk, 0, group).reshape(SHAPE)


#: Each in PopXL, and what it does across replicas to values and to gradients.
ACROSS = {
    "all_reduce": (collectives.replicated_all_reduce, summed, _nothing),
    "open": (tp.replicated_all_reduce_identical_inputs, _same, summed),
    "close": (tp.replicated_all_reduce_identical_grad_inputs, summed, _same),
    "both_ways": (tp.replicated_all_reduce, summed, summed),
    "regather": (_regather, _regathered, _regathered),
}


class _Across(torch.autograd.Function):
    @staticmethod
    def forward(context, t, name, peers):
        context.name, context.peers = name, peers
        return ACROSS[name][1](t, peers).clone()

    @staticmethod
    def backward(context, gradient):
        return ACROSS[context.name][2](gradient, context.peers), None, None


class _Interpreter:
    def block(self, statements, x, y, flags):
        """`flags` has a bool for each grouping. Both results depend on both operands."""
        scope = [x, y]
        for s in statements:
            a, b = (scope[-1 - back % len(scope)] for back in (s.a, s.b))
            if s.name in SMOOTH:
                scope.append(SMOOTH[s.name][self.side](a, b))
            elif s.name in ACROSS:
                scope.append(self.across(s, a) / 2 + b / 2)
            else:
                scope.extend(getattr(self, s.name)(s, a, b, flags))
        return (scope[-1] + x - y) / 2, (scope[-2] + x + y) / 2


class Recorder(_Interpreter):
    side = 0

    def __init__(self):
        self._graphs = {}

    def graph(self, statements, a, b, flags):
        """Equal statements share a graph."""

        def body(x, y, flags):
            return self.block(statements, x, y, flags)

        if statements not in self._graphs:
            self._graphs[statements] = popxl.gir().create_graph(body, a, b, flags)
        return self._graphs[statements]

    def across(self, s, a):
        return ACROSS[s.name][0](a, group=popxl.gir().replica_grouping(*group_of(s)))

    def call(self, s, a, b, flags):
        for _ in range(1 + s.n % 2):
            a, b, *_ = ops.call(self.graph(s.body, a, b, flags), a, b, flags)
        return a, b

    def repeat(self, s, a, b, flags):
        graph = self.graph(s.body, a, b, flags)
        x, y = ops.repeat(graph, s.n % 3, ops.identity(a), ops.identity(b), flags)
        return a + x, b + y

    def conditional(self, s, a, b, flags):
        branches = [self.graph(body, a, b, flags) for body in (s.body, s.otherwise)]
        flag = flags[list(GROUPS).index(sharing_a_branch(s, ACROSS))]
        return ops.conditional(flag, *branches, [a, b, flags], [b, a, flags])


class Reference(_Interpreter):
    side = 1

    def across(self, s, a):
        return _Across.apply(a, s.name, peers_in(group_of(s)))

    def call(self, s, a, b, flags):
        for _ in range(1 + s.n % 2):
            a, b = self.block(s.body, a, b, flags)
        return a, b

    def repeat(self, s, a, b, flags):
        x, y = a, b
        for _ in range(s.n % 3):
            x, y = self.block(s.body, x, y, flags)
        return a + x.detach(), b + y.detach()

    def conditional(self, s, a, b, flags):
        flag = flags[:, list(GROUPS).index(sharing_a_branch(s, ACROSS)), None, None]
        pairs = zip(self.block(s.body, a, b, flags), self.block(s.otherwise, b, a, flags))
        return [torch.where(flag, *pair) for pair in pairs]
