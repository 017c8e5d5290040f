"""Graphs as text."""

import re

import numpy as np
import popxl
import popxl_addons as addons
import pytest
from popart import popart_exception
from popxl import ops
from popxl_addons.layers import Linear

from popxl_torch import listing


def lines_of(program):
    return [line.partition("  #")[0].strip() for line in listing(program).splitlines()]


def bump(total: popxl.TensorByRef, x):
    total += x


def test_an_ir_shows_its_state_groupings_and_callees():
    ir = popxl.Ir(replication=4)
    with ir.main_graph, popxl.in_sequence():
        pairs = ir.replica_grouping(stride=2, group_size=2)
        ends = ir.replica_grouping_from_assignments([0, 1, 1, 0])
        w = popxl.variable(np.ones((2, 3), np.float32), name="w", replica_grouping=pairs)
        popxl.variable(np.ones((2, 3), np.float32), name="odd", replica_grouping=ends)
        buffer = popxl.replica_sharded_buffer((4, 2), popxl.float16, entries=3)
        popxl.remote_replica_sharded_variable(np.ones((4, 2), np.float16), buffer, 2, name="far")
        ops.remote_load(buffer, 2, "shard")
        x = ops.host_load(popxl.h2d_stream((3,), popxl.float32, "feed"), "x")
        ops.repeat(ir.create_graph(bump, w, x), 5, w, x)
        ops.collectives.replicated_all_reduce(w, group=pairs)
        with popxl.ipu(1):
            ops.ipu_copy(x, 1) * popxl.constant([1.0, 2.0, 3.0], name="ramp")
    lines = lines_of(ir)
    assert lines[:6] == [
        "Ir(replication=4, num_host_transfers=1)",
        "h2d feed: float32 (3,)",
        "buffer remote0: 3 x float16 (2,) of (4, 2)",
        "variable w: float32 (3,), equal in groups(size=2, stride=2)",
        "variable odd: float32 (3,), equal in groups(assignment=[0, 1, 1, 0])",
        "variable far: float16 (4, 2), equal in groups(size=4, stride=1), in 4 shards, "
        "at remote0[2]",
    ]
    text = "\n".join(lines)
    assert "shard: float16 (2,) of (4, 2) = remote_load(2, buffer=remote0)" in lines
    assert "repeat(bump_subgraph(0), ref w, x, count=5)" in lines
    assert "replicated_all_reduce(w, group=groups(size=2, stride=2), how='add')" in text
    assert re.search(r"ramp: float32 \(3,\) = constant\n.*, ramp\) on the compute .* IPU 1", text)
    assert lines[-2:] == [
        "graph bump_subgraph(0) (ref total: float32 (3,), x: float32 (3,)):",
        "add: float32 (3,) = add_(total, x)",
    ]
    assert listing(ir).endswith(f"# test_listing.py:{bump.__code__.co_firstlineno + 1}")


def test_every_tensor_of_a_gradient_graph_has_a_name_of_its_own():
    ir = popxl.Ir()
    with ir.main_graph:
        graph = ir.create_graph(lambda x: ops.mean(x * x * x), popxl.constant([1.0, 2.0]))
        text = listing(popxl.transforms.autodiff(graph).graph)
    names = re.findall(r"([\w']+): float32", text)
    assert len(names) == len(set(names)) and "mul'1" in names
    assert "= mean_grad(" in text and " at 0x" not in text


def test_wrappers_stand_for_what_they_wrap():
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.constant(np.ones((1, 2), np.float32))
        factories, graph = Linear(3).create_graph(x)
        bound = graph.bind(factories.init())
        addons.host_store(*bound.call(x))
    assert listing(graph) == listing(bound) == listing(graph.graph) == graph.print_schedule()
    assert listing(popxl.Session(ir)) == listing(ir)
    assert listing(ir).endswith(listing(ir.main_graph))
    with pytest.raises(TypeError, match="an Ir, a graph or a Session"):
        listing(x)


def test_the_variable_lists_a_program_that_is_then_refused(monkeypatch, capsys):
    monkeypatch.setenv("POPXL_TORCH_LISTING", "1")
    ir = popxl.Ir()
    with ir.main_graph:
        x = popxl.variable([1.0])
        addons.host_store(-x)
        x += 1
    with pytest.raises(popart_exception, match="ambiguity"):
        popxl.Session(ir)
    assert capsys.readouterr().err.strip() == listing(ir)
