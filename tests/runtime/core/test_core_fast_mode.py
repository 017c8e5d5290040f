"""Fast mode really shares, fuses and works in place, and copies where anyone could tell."""

from collections import Counter

import numpy as np
import popxl
import pytest
from core_programs import assert_close, evaluate, per_replica, program, random, store
from popxl import TensorByRef, ops
from popxl.ops.var_updates import accumulate_

from popxl_torch import fast


def steps(session):
    return Counter(step.op.name for step in session._executable.program.walk())


def addresses(session, variable):
    replicas = range(session.ir.replication_factor)
    return [session._executable.read(variable._core, r).data_ptr() for r in replicas]


def test_a_variable_is_updated_in_place_through_calls_and_loops():
    def bump(t: TensorByRef):
        accumulate_(t.flatten_(), popxl.constant(np.ones(6), t.dtype))

    def call(t: TensorByRef):
        ops.call(popxl.gir().create_graph(bump, t), t)

    with program() as ir:
        weight = popxl.variable(random(2, 3))
        ops.repeat(ir.create_graph(call, weight), 3, weight)
    assert steps(popxl.Session(ir, "ipu_model"))["copy"] > 0
    with popxl.Session(ir, fast.Device()) as session:
        before = addresses(session, weight)
        session.run()
    assert steps(session)["copy"] == 0 and addresses(session, weight) == before
    assert_close(session.get_tensor_data(weight), random(2, 3) + 3)


@pytest.mark.parametrize(
    "twist, copies",
    [(None, 0), ("read afterwards", 1), ("loaded twice", 1), ("stored twice", 1), ("moved", 1)],
)
def test_a_slot_is_updated_in_place_unless_anyone_could_tell(twist, copies):
    def update(offset):
        earlier = ops.remote_load(buffer, offset)
        slot = ops.remote_load(buffer, offset) if twist == "loaded twice" else earlier
        accumulate_(slot, popxl.constant([1.0, 1.0]))
        ops.remote_store(buffer, 0 if twist == "moved" else offset, slot)
        if twist == "stored twice":
            ops.remote_store(buffer, 0, slot)
        elif twist in ("read afterwards", "loaded twice"):
            store(earlier)

    with program() as ir:
        buffer = popxl.remote_buffer([2], popxl.float32, 2)
        offset = popxl.variable(1)
        branches = ir.create_graph(update, offset), ir.create_empty_graph()
        ops.conditional(popxl.variable(True), *branches, [offset])
    assert steps(popxl.Session(ir, fast.Device()))["copy"] == copies


def test_a_loop_does_not_overwrite_a_start_that_it_also_reads(device):
    with program() as ir:
        start = -popxl.variable(1.0)
        graph = ir.create_graph(accumulate_, start, start)
        (total,) = evaluate(ir, device, *ops.repeat(graph, 3, start, ops.identity(start)))
    assert total == -4


def test_equal_replicas_hold_one_tensor():
    with program(4) as ir:
        summed, paired, apart = (popxl.variable(random(3)) for _ in range(3))
        own, pairs = per_replica(random(4, 3)), ir.replica_grouping(2, 2)
        accumulate_(summed, ops.collectives.replicated_all_reduce(own))
        accumulate_(paired, ops.collectives.replicated_all_reduce(own, group=pairs))
        accumulate_(apart, own)
    for device, counts in (("ipu_model", [4, 4, 4]), (fast.Device(), [1, 2, 4])):
        with popxl.Session(ir, device) as session:
            session.run()
        assert [len(set(addresses(session, v))) for v in (summed, paired, apart)] == counts


@pytest.mark.parametrize("low_rank_first", [False, True])
def test_a_low_rank_product_is_added_in_place_whenever_it_is_made(low_rank_first):
    x, down, up = random(70, 5), random(5, 2), random(2, 5)
    with program() as ir:
        rows, narrow, wide, out = map(popxl.variable, (x, down, up, 0 * x))
        terms = [lambda: ops.tanh(rows), lambda: rows @ narrow @ wide]
        first, second = (term() for term in (terms[::-1] if low_rank_first else terms))
        ops.var_updates.copy_var_update_(out, first + second)
    with popxl.Session(ir, fast.Device()) as session:
        session.run()
    assert (steps(session)["matmul_into"], steps(session)["add"]) == (1, 0)
    assert_close(session.get_tensor_data(out), np.tanh(x) + x @ down @ up)


@pytest.mark.parametrize("transposed", [False, True])
def test_products_are_fused_and_constant_weights_packed(transposed):
    x, w, b = random(2, 3), random(3, 3), random(3)
    with program() as ir:
        rows, weight, bias, total = map(popxl.variable, (x, w.T if transposed else w, b, w))
        y = rows @ (weight.T if transposed else weight) + bias
        accumulate_(total, rows.T @ y)
    with popxl.Session(ir, fast.Device()) as session:
        session.run()
    counts = steps(session)
    assert [counts[name] for name in ("packed_matmul", "matmul_into", "add", "copy")] == [
        1,
        1,
        0,
        0,
    ]
    assert_close(session.get_tensor_data(total), w + x.T @ (x @ w + b))
    assert_close(session.get_tensor_data(weight), w.T if transposed else w)


@pytest.mark.parametrize("weight", [popxl.variable, popxl.constant], ids=["packed", "plain"])
def test_a_fused_bias_need_not_be_contiguous(device, weight):
    x, w, b = random(2, 3), random(3, 4), random(8)
    with program() as ir:
        bias = popxl.variable(b)[::2]
        (y,) = evaluate(ir, device, popxl.constant(x) @ weight(w) + bias)
    assert_close(y, x @ w + b[::2])
