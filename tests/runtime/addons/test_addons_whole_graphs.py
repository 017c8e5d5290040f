"""Transforms and estimates that take a finished graph."""

import numpy as np
import popxl
import popxl_addons as addons
import pytest
from addons_programs import assert_close, program, random, run, spec, store
from popxl import ops
from popxl_addons import performance_utils as performance
from popxl_addons.patterns import apply_pre_alias_patterns
from popxl_addons.transforms.repeat_graph import repeat_graph


@pytest.mark.parametrize("while_open", [False, True])
def test_the_main_graph_repeats_with_its_streams_and_variables(device, while_open):
    data = random(3, 2)
    with program() as ir:
        ir.num_host_transfers = 3
        _, source, x = addons.host_load(data[0], popxl.float32, "x")
        total = popxl.variable(np.zeros(2, np.float32))
        total += ops.call(ir.create_graph(lambda x: x * 2, x), x)[0]
        (sink,) = store(total)
        body = repeat_graph(ir.main_graph, 3) if while_open else None
    body = body or repeat_graph(ir.main_graph, 3)
    assert x in body and total in ir.main_graph and body.inputs[0] in body._by_ref_inputs
    with popxl.Session(ir, device) as session:
        assert_close(session.run({source: data})[sink], 2 * data.cumsum(0))
    assert_close(session.get_tensor_data(total), 2 * data.sum(0))


@pytest.mark.parametrize("count", [0, 1, 4])
def test_a_subgraph_repeats_under_its_calls_and_gives_its_last_outputs(device, count):
    def advance(step, total: popxl.TensorByRef):
        total += step
        return total * 10, step

    with program() as ir:
        total = popxl.variable(1.0)
        graph = ir.create_graph(advance, spec(), total)
        outputs = ops.call(graph, 2, total)
        assert (repeat_graph(graph, count) is graph) == (count <= 1)
        streams = store(*outputs, total)
    end = 1 + 2 * max(count, 1)
    assert run(ir, device, streams) == [10 * end, 2, end]


def test_patterns_take_only_known_levels():
    for level in ("no_patterns", "minimal", "default", "all"):
        apply_pre_alias_patterns(popxl.Ir(), level)
    with pytest.raises(ValueError, match="level"):
        apply_pre_alias_patterns(popxl.Ir(), "most")


def test_flops_count_every_round_on_every_replica(capsys):
    def layer(x, w, gain):
        return ops.layer_norm(x @ w, gain, gain) + x

    with program(2) as ir:
        operands = [popxl.variable(random(*shape)) for shape in [(30, 20), (20, 20), (20,)]]
        graph = ir.create_graph(layer, *operands)
        (y,) = ops.repeat(graph, 5, *operands)
        store(y * 3)
    one_call = {"matmul": 2 * 30 * 20 * 20, "layer_norm": 7 * 600, "add": 600}
    assert performance.evaluate_FLOPs(graph) == {(graph.name, k): n for k, n in one_call.items()}
    assert addons.total_FLOPs(ir) == 2 * (5 * sum(one_call.values()) + 600)

    performance.print_FLOPs(performance.evaluate_ir_FLOPs(ir))
    lines = capsys.readouterr().out.splitlines()
    assert (lines[0], lines[-1]) == ("matmul: 240.00e3", "total: 289.20e3")
    performance.print_FLOPs(performance.evaluate_ir_FLOPs(ir), "graph", "nearest")
    assert capsys.readouterr().out.splitlines()[1] == "main: 1.20e3"
    assert performance.format_flops_scientific(0) == "0.00e0"
