"""Cases of the collectives, over each grouping of four replicas."""

import popxl
import torch
import torch.nn.functional as F
from core_op_cases import MIXED, ROW, SPREAD, A, B, Case, X, Y, op_named
from core_programs import random
from popxl import ops
from popxl.ops import collectives
from popxl_addons.ops import replicated_all_reduce_TP as tp

CASES = []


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

    def sliced(t, drop=True):  # its gradient is gathered
        summed = own(total(t))
        chunks = _with_gradient(own(t), summed)
        return chunks.squeeze(1) if drop else chunks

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
    add(
        "replica_sharded_slice", lambda t: sliced(F.pad(t.flatten(1), padding), drop=False), grads=A
    )
    add(
        "replicated_reduce_scatter:and back",
        lambda t: members(t).amax(1),
        lambda t, group: collectives.replicated_all_gather(
            collectives.replicated_reduce_scatter(t, "max", group, True), group=group
        ),
        blocked=True,
    )

    def sliced_and_gathered(t):
        shards = sliced(F.pad(t.flatten(1), (0, -9 % size)), drop=False)
        return gathered(shards).flatten(1)[:, :9].view(t.shape)

    add(
        "replica_sharded_slice:and back",
        sliced_and_gathered,
        lambda t, group: collectives.replicated_all_gather(
            collectives.replica_sharded_slice(t, group), group=group
        ),
        data=random(4, 3, 3),
        grads=A,
    )
    add(
        "replicated_slice:inner",
        lambda t: sliced(t.transpose(1, 2)).transpose(1, 2),
        data=random(4, 3, 8),
        options={"axis": 1},
        grads=A,
    )
    add("replicated_all_gather:scalar", gathered, data=ROW, grads=A)
    add("replicated_all_gather:negative", lambda t: gathered(t).flatten(1, 2), options={"axis": -1})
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
_add_collectives(1, 2, [[0, 1], [0, 1], [2, 3], [2, 3]])
_add_collectives(2, 2, [[0, 2], [1, 3]] * 2)
_add_collectives(1, 1, [[0], [1], [2], [3]])


def _across_ipus(name):
    def op(a, b):
        first, second = op_named(name)([a, b], [0, 1])
        return ops.concat([first, second.copy_to_ipu(0)])

    return op


def _summed(a, b):
    return torch.cat([a + b, a + b])


for name, reference in {
    "all_reduce": _summed,
    "all_reduce_identical_inputs": lambda *ts: _with_gradient(torch.cat(ts), _summed(*ts)),
    "all_reduce_identical_grad_inputs": lambda *ts: _with_gradient(_summed(*ts), torch.cat(ts)),
}.items():
    CASES.append(Case(name, (X, Y), reference, _across_ipus(name), grads=B, bad=MIXED))
