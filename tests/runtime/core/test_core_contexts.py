"""The Ir and its options, the graph stack, placement, names, and hooks."""

import inspect
from typing import Optional, Tuple

import popdist
import popxl
import pytest
from core_programs import evaluate, program, spec
from popart import popart_exception
from popxl import TensorByRef, context, in_sequence, ops


def test_an_ir_and_its_options():
    ir = popxl.Ir(replication=2)
    ir.replication_factor = 4
    assert (ir.instance_replication_factor, ir.num_host_transfers) == (4, 1)
    assert ir.id != popxl.Ir().id and ir != popxl.Ir()
    ir._pb_ir.getSessionOptions().engineOptions["a"] = "b"
    assert vars(ir._pb_ir.getSessionOptions()) == {
        "partialsTypeMatMuls": "",
        "enableStochasticRounding": False,
        "numIOTiles": 0,
        "engineOptions": {"a": "b"},
        "enableInplaceAmbiguityChecking": True,
        "enableStableNorm": False,
        "aliasZeroCopy": True,
    }
    with pytest.raises(TypeError):
        ir.__eq__(None)


def test_without_a_launcher_there_is_one_instance():
    assert not popdist.isPopdistEnvSet()
    assert (popdist.getInstanceIndex(), popdist.getNumInstances()) == (0, 1)
    assert popxl.Ir("popdist").replication_factor == popdist.getNumLocalReplicas() == 1


def test_graphs_stack_and_can_be_entered_again():
    ir = popxl.Ir()
    graph = ir.create_empty_graph("part")
    for count in (1, 2):
        with ir.main_graph, graph:
            assert (popxl.gcg(), popxl.gmg(), popxl.gir()) == (graph, ir.main_graph, graph._ir)
            popxl.graph_output(t := popxl.graph_input([2], popxl.int32, "t"))
        assert len(graph.inputs) == len(graph.outputs) == count
    assert t in graph and t not in ir.main_graph and graph.ir is ir
    for lookup in (popxl.gcg, popxl.gmg, popxl.gir, lambda: popxl.remote_buffer([1], t.dtype)):
        with pytest.raises(RuntimeError):
            lookup()


def test_a_graph_lists_what_it_holds():
    class Negate(popxl.Module):
        def build(self, x):
            return -x

    with program() as ir:
        w, c = popxl.variable(1.0, name="w"), popxl.constant(1.0, name="c")
        graph = ir.create_graph(Negate(), w)
        (y,) = ops.call(graph, w)
    main, (x,) = ir.main_graph, graph.inputs
    assert graph.name == "test_a_graph_lists_what_it_holds.Negate_subgraph(0)"
    assert (main.tensors, main.variables, main.constants) == ((w, c, y), (w,), (c,))
    assert main.called_graphs == [graph] and graph.inputs_by_name == {"x": x}
    assert main.get_tensor("w") is w and graph.get_tensor(x.id) is x
    with pytest.raises(popart_exception):
        graph.get_tensor("x")


@pytest.mark.parametrize(
    "annotation, by_ref", [(Tuple[TensorByRef], 2), (Optional[TensorByRef], 0), (popxl.Tensor, 0)]
)
@pytest.mark.filterwarnings("ignore:The SDK takes the list")
def test_which_sequences_are_by_reference(annotation, by_ref):
    def f(items: annotation, **named: TensorByRef):
        pass

    assert len(popxl.Ir().create_graph(f, [spec(), spec()], a=spec())._by_ref_inputs) == by_ref + 1


def test_other_containers_pass_through_without_becoming_inputs():
    arguments, seen = ({"a": spec()}, [[spec()]], (1, 2), []), []
    assert not popxl.Ir().create_graph(lambda *a: seen.extend(a), *arguments).inputs
    assert tuple(seen) == arguments


def test_contexts_govern_subgraphs_and_change_no_value(device):
    def bumped(t):
        t += 1
        return -t

    ir, state = popxl.Ir(), context.get_current_context()
    ir._pb_ir.getSessionOptions().numIOTiles = 32
    with ir.main_graph, popxl.ipu(1), popxl.io_tiles(), popxl.name_scope("a"), in_sequence():
        assert (state.ipu_id, state.io_tile_set, state.name_scopes) == (1, True, ["a"])
        graph = ir.create_graph(bumped, spec())
        (y,) = ops.call(graph, popxl.constant(2.0))
    assert (state.ipu_id, state.io_tile_set, state.in_sequence) == (0, False, None)
    assert graph.inputs[0].name == "a/t" and (y.ipu, y.tile_set) == (1, "IO")
    assert evaluate(ir, device, y) == [-3]


def test_a_variable_lies_where_it_is_first_used_and_a_constant_anywhere():
    with program() as ir:
        w, c = popxl.variable(1.0), popxl.constant(1.0)
        with popxl.ipu(1):
            ops.add(w, c)
        y = -c + c
        count = len(ir._nodes())
        with pytest.raises(ValueError, match="IPU 1"):
            ops.add(w, y)
    assert (w.ipu, y.ipu, len(ir._nodes())) == (1, 0, count)


def test_hooks_see_new_ops_until_they_are_removed():
    everywhere, in_main = [], []
    with program() as ir:
        x, state = popxl.variable(1.0), context.get_current_context()
        handle = state.register_op_created_hook(everywhere.append)
        own_handle = ir.main_graph.register_op_created_hook(in_main.append)
        ops.call(ir.create_graph(ops.negate, x), x)
        state.remove_op_created_hook(handle)
        ir.main_graph.remove_op_created_hook(own_handle)
        ops.exp(x)
    assert (len(everywhere), in_main) == (2, everywhere[1:])


@pytest.mark.parametrize("decorate", [context.op_debug_context, context.op_debug_context("name")])
def test_a_programs_own_op_can_point_at_its_caller(decorate):
    @decorate
    def widen(t):
        return ops.cast(t, popxl.float64)

    with program() as ir:
        _, line = widen(popxl.variable(1.0)), inspect.currentframe().f_lineno
        assert context.get_source_location(0) == (__file__, line + 1)
    with pytest.raises(popart_exception, match=f"test_core_contexts.py:{line} "):
        popxl.Session(ir)


def test_a_dot_checkpoint_draws_every_graph(tmp_path):
    with program() as ir:
        x = popxl.variable([1.0], name='a "w"')
        ops.call(ir.create_graph(ops.exp, x), x)
    ir.dot_checkpoint("early", tmp_path / "dots")
    text = (tmp_path / "dots" / "early.dot").read_text()
    assert (text.count("subgraph cluster"), text.count("->")) == (2, 4)
    assert r'label="a \"w\"\nfloat32 (1,)"' in text
