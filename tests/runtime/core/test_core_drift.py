"""Which updates of a float16 variable's copies would drift apart under stochastic rounding."""

import contextlib

import numpy as np
import popxl
import pytest
from core_programs import program
from popxl import TensorByRef, ops
from popxl.ops.collectives import (
    replica_sharded_slice,
    replicated_all_gather,
    replicated_all_reduce,
)
from popxl.ops.var_updates import accumulator_zero_, copy_var_update_

from popxl_torch import PortabilityWarning

ONES = np.ones(4, np.float16)


def called(update):
    def callee(t: TensorByRef):
        update(t)

    return lambda v: ops.call(popxl.gir().create_graph(callee, v), v)


def all_reduced(v, size=4):
    group = popxl.gir().replica_grouping(group_size=size)
    copy_var_update_(v, replicated_all_reduce(v * 0.3, "mean", group))


def stored(v, entry, through=lambda t: t):
    buffer = popxl.remote_buffer(v.shape, v.dtype, 2)
    popxl.remote_variable(ONES, buffer, 0)
    store = popxl.gir().create_graph(lambda t: ops.remote_store(buffer, entry, t), v)
    ops.call(store, through(ops.remote_load(buffer, 0)))


DRIFTS = {
    "in place": lambda v: ops.add_(v, v),
    "in a call": called(lambda v: ops.add_(v, v)),
    "through a view": lambda v: ops.relu_(ops.slice_(v, 0, 2)),
    "copied in": lambda v: copy_var_update_(v, (v * 0.3).reshape((4,))),
    "reduced over half the holders": lambda v: all_reduced(v, 2),
    "stored by a callee": lambda v: stored(v, 0, lambda t: t * 0.3),
}
AGREES = {
    "only read in a call": called(ops.negate),
    "zeroed": accumulator_zero_,
    "given a constant": lambda v: copy_var_update_(v, popxl.constant(ONES)),
    "all-reduced": all_reduced,
    "all-reduced in a call": called(all_reduced),
    "updated in slices": lambda v: copy_var_update_(
        v, replicated_all_gather(replica_sharded_slice(v) * 0.3)
    ),
    "stored unchanged": lambda v: stored(v, 0),
    "stored in another entry": lambda v: stored(v, 1, lambda t: t * 0.3),
}


@pytest.mark.parametrize("name", [*DRIFTS, *AGREES])
def test_only_copies_that_are_rounded_apart_are_reported(name):
    with program(4) as ir:
        ir._pb_ir.getSessionOptions().enableStochasticRounding = True
        {**DRIFTS, **AGREES}[name](popxl.variable(ONES))
    drifts = pytest.warns(PortabilityWarning, match="drift apart")
    with drifts if name in DRIFTS else contextlib.nullcontext():
        popxl.Session(ir, "ipu_hw")
