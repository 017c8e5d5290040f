"""Profiles: what is counted, for which graph, and that it changes nothing."""

import itertools
from types import SimpleNamespace

import numpy as np
import popxl
import popxl_addons as addons
import pytest
from popxl import ops

import popxl_torch
from popxl_torch.engine.runtime import meter

SIZE = 300  # too large for fast mode to hoist out of a loop
BYTES = SIZE * SIZE * 4


def inner(x):
    return ops.sin(x)


def outer(x):
    (y,) = ops.call(popxl.gir().create_graph(inner, x), x)
    return ops.cos(y).T


@pytest.fixture
def session(device):
    """Each run takes three rounds of `outer` over a variable, and then the sum."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        x = popxl.variable(np.zeros((SIZE, SIZE), np.float32))
        (y,) = ops.repeat(ir.create_graph(outer, x), 3, x)
        ops.var_updates.copy_var_update_(x, y)
        addons.host_store(ops.sum(y))
    with popxl.Session(ir, device) as session:
        yield session


def test_time_goes_to_the_op_its_line_and_every_graph_above_it(session, monkeypatch):
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    with popxl_torch.profile() as profile:  # each op now takes one second
        session.run(), session.run()
    graphs = profile.by_graph
    assert list(graphs) == ["main", "outer_subgraph(0)", "inner_subgraph(1)"]
    line = f"{__file__}:{inner.__code__.co_firstlineno + 1}"
    assert graphs["inner_subgraph(1)"] == profile.by_op["sin"] == profile.by_line[line]
    assert (profile.runs, profile.by_op["sin"].calls, profile.by_op["sin"].seconds) == (2, 6, 6)
    assert graphs["outer_subgraph(0)"].seconds >= 18  # sin, cos and transpose
    assert graphs["main"] == profile.total
    assert profile.total.seconds == sum(cost.calls for cost in profile.by_op.values())
    (row,) = (line.split() for line in str(profile).splitlines() if line.endswith("  sin"))
    assert row[:5] == ["6,000.00", f"{6 / profile.total.seconds:.1%}", "6", "2.1", "MiB"]


def test_memory_counts_new_results_until_they_are_freed(device):
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable(np.zeros((SIZE, SIZE), np.float32))
        a = ops.sin(x)
        b = ops.cos(a)
        c = a * b  # all three are held here
        addons.host_store(ops.sum(ops.tanh(c).T))
    with popxl.Session(ir, device) as session, popxl_torch.profile() as profile:
        session.run(), session.run()
    costs = {op: (c.allocated / BYTES, c.peak / BYTES) for op, c in profile.by_op.items()}
    expected = {"sin": (2, 1), "cos": (2, 2), "mul": (2, 3), "tanh": (2, 2), "transpose": (0, 1)}
    assert {op: costs[op] for op in expected} == expected
    assert costs["remote_load"] == (0, 0)
    assert (profile.stored, profile.total.peak) == (BYTES, 3 * BYTES)


def test_profiled_and_plain_runs_continue_one_another(session):
    x, totals = 0.0, []
    with popxl_torch.profile() as whole:
        totals += session.run().values()
        with popxl_torch.profile() as part:
            totals += session.run().values()
    totals += session.run().values()
    for total in totals:
        for _ in range(3):
            x = np.cos(np.sin(x))
        np.testing.assert_allclose(total / SIZE**2, x, rtol=1e-5)
    assert (whole.runs, part.runs) == (2, 1)
    assert (whole.by_op["cos"].calls, part.by_op["cos"].calls) == (6, 3)


def test_nothing_is_measured_outside_a_profile(session, monkeypatch):
    with pytest.raises(KeyError), popxl_torch.profile() as profile:
        session.run()
        raise KeyError
    monkeypatch.setattr(meter, "time", None)
    session.run()
    assert profile.runs == 1


def test_only_the_branch_that_runs_is_counted_with_its_collective(device):
    def shared(x):
        return ops.collectives.replicated_all_reduce(x)

    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        x = popxl.variable([1.0, 2.0], replica_grouping=ir.replica_grouping(group_size=1))
        branches = ir.create_graph(shared, x), ir.create_graph(inner, x)
        addons.host_store(*ops.conditional(popxl.variable(True), *branches, [x], [x]))
    with popxl.Session(ir, device) as session, popxl_torch.profile() as profile:
        session.run()
    assert [name.endswith("shared_subgraph(0)") for name in profile.by_graph] == [False, True]
    assert profile.by_op["replicated_all_reduce"].calls == 1 and "sin" not in profile.by_op


def test_an_empty_profile_says_so():
    with popxl_torch.profile() as profile:
        assert str(profile) == "No Session ran."
