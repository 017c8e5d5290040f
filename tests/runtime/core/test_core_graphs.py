"""Making graphs, running one from another, and ordering their ops."""

import contextlib
import functools
from typing import List

import numpy as np
import popxl
import pytest
from core_programs import evaluate, program, spec
from popart import popart_exception
from popxl import TensorByRef, in_sequence, ops
from popxl.transforms import autodiff, io_tile_exchange

from popxl_torch import PortabilityWarning


def numbers(ir, device, *tensors):
    return [array.item() for array in evaluate(ir, device, *tensors)]


def bump(t: TensorByRef):
    t += 1


@pytest.mark.filterwarnings("ignore:.*is only the text", "ignore:The SDK takes the list")
def test_inputs_follow_the_signature():
    def f(a, items: List[TensorByRef], *rest: TensorByRef, flag, b: "TensorByRef", **named):
        assert (type(items), type(rest), flag) == (list, tuple, {"a": 1})
        popxl.graph_output(popxl.graph_input(**a.spec, name="extra"))
        return [a]

    with program() as ir:
        s = spec(2)
        graph = ir.create_graph(f, s, (s, s), s, z=s, b=s, flag={"a": 1}, y=s)
    names = ["a", "items_0", "items_1", "rest_0", "b", "z", "y", "extra"]
    assert [t.name for t in graph.inputs] == names
    assert {t.name for t in graph._by_ref_inputs} == {"items_0", "items_1", "rest_0"}
    assert [t.name for t in graph.outputs] == ["extra", "a"]
    assert graph.inputs[0].id == "test_inputs_follow_the_signature.f_subgraph(0)/a"


def test_names_are_scoped_and_never_clash():
    with program(), popxl.name_scope("a"), popxl.name_scope("b"):
        first, second = popxl.constant(0), popxl.constant(0)
    assert first.id == "a/b/t" and second.id.startswith("a/b/t__t")


@pytest.mark.parametrize(
    "exception, use",
    [
        (TypeError, lambda ir, g, x: ir.create_graph(functools.partial(bump), x)),
        (TypeError, lambda ir, g, x: ir.create_graph(lambda items: None, [x, 1])),
        (ValueError, lambda ir, g, x: ir.create_graph(bump, x, x)),
        (ValueError, lambda ir, g, x: ir.create_graph(lambda: 1)),
        (ValueError, lambda ir, g, x: ir.create_graph(lambda t: t + x, x)),
        (ValueError, lambda ir, g, x: ir.create_graph(lambda: popxl.variable(1))),
        (ValueError, lambda ir, g, x: ops.call(g)),
        (ValueError, lambda ir, g, x: ops.call(g, np.ones(2))),
        (ValueError, lambda ir, g, x: ops.call(g, x, inputs_dict={g.inputs[0]: x})),
        (ValueError, lambda ir, g, x: ops.call(g, g.inputs[0])),
        (popart_exception, lambda ir, g, x: ops.call(g, popxl.constant(1))),
        (popart_exception, lambda ir, g, x: ops.call(g, ops.init((), x.dtype, meta_shape=[2]))),
        (ValueError, lambda ir, g, x: ops.repeat(g, -1, x)),
        (ValueError, lambda ir, g, x: ops.repeat(ir.create_graph(lambda t: (t, t), x), 2, x)),
        (popart_exception, lambda ir, g, x: ops.repeat(ir.create_graph(ops.add, x, x), 2, x, x)),
        (popart_exception, lambda ir, g, x: ops.repeat(ir.create_graph(ops.isnan, x), 2, x)),
        (popart_exception, lambda ir, g, x: ops.conditional(x, g, g, [x], [x])),
        (NotImplementedError, lambda ir, g, x: ops.conditional(ops.isnan(x), g, g, [x], [x])),
        (ValueError, lambda ir, g, x: ops.remote_code_load(ir.main_graph, "executable")),
        (NotImplementedError, lambda ir, g, x: ops.remote_code_load(g, "buffer")),
        (RuntimeError, lambda ir, g, x: popxl.Ir().main_graph.__enter__()),
        (TypeError, lambda ir, g, x: in_sequence(None).__enter__()),
        (TypeError, lambda ir, g, x: g == x),
    ],
)
def test_misuse(exception, use):
    with program() as ir:
        x = popxl.variable(1.0)
        graph = ir.create_graph(bump, x)
        with pytest.raises(exception):
            use(ir, graph, x)
        assert popxl.gcg() is ir.main_graph


@pytest.mark.filterwarnings("ignore:.*passes that by value")
def test_each_level_of_a_call_needs_its_own_reference(device):
    def by_value(t):
        ops.call(inner, t)
        return t

    def by_reference(t: TensorByRef):
        ops.call(inner, t)

    with program() as ir:
        a, b, c = map(popxl.variable, (1, 10, 100))
        inner = ir.create_graph(bump, a)
        outer = ir.create_graph(by_value, a)
        (copy,) = ops.call(outer, a)
        ops.call(ir.create_graph(by_reference, b), b)
        ops.call_with_info(outer, c).set_parent_input_modified(c)
        assert numbers(ir, device, a, copy, b, c) == [1, 2, 11, 101]


def test_a_call_site_connects_both_graphs(device):
    with program() as ir:
        x = popxl.variable(5.0)
        graph = ir.create_graph(ops.sub, x, x)
        site = ops.call_with_info(graph, x, inputs_dict={graph.inputs[1]: 2})
        assert site.called_graph is graph and site.parent_to_graph(x) is graph.inputs[0]
        assert site.graph_to_parent(graph.outputs[0]) is site.parent_output(0)
        with pytest.raises(ValueError):
            site.graph_to_parent(x)
        assert numbers(ir, device, *site.outputs) == [3]


@pytest.mark.parametrize("count, expected", [(0, [0, 1, 0]), (1, [1, 1, 1]), (6, [8, 13, 6])])
def test_a_loop_carries_by_position_and_by_reference(device, count, expected):
    def fibonacci(a, b: TensorByRef, rounds: TensorByRef):
        rounds += 1
        return b, a + b

    with program() as ir:
        a, b, rounds = map(popxl.variable, (0, 1, 0))
        results = ops.repeat(ir.create_graph(fibonacci, a, b, rounds), count, a, b, rounds)
        assert numbers(ir, device, *results, rounds, a) == [*expected, 0]


def test_outputs_that_autodiff_adds_later_are_not_carried(device):
    with program() as ir:
        x, w = popxl.variable(1.0), popxl.variable(2.0)
        graph = ir.create_graph(lambda x, w: (x + 1) * w, x, w)
        (y,) = ops.repeat(graph, 3, x, w)
        autodiff(graph)
        assert len(graph.outputs) == 2 and numbers(ir, device, y) == [22]


@pytest.mark.parametrize("flag, expected", [(True, -3), (False, 15)])
def test_each_branch_has_its_own_inputs(device, flag, expected):
    with program() as ir:
        x = popxl.variable(3)
        branches = ir.create_graph(ops.negate, x), ir.create_graph(ops.mul, x, x)
        results = ops.conditional(popxl.variable(flag), *branches, [x], [x, 5])
        assert numbers(ir, device, *results) == [expected]


def _unordered(x):
    x += 1
    ops.negate(x)


def _through_a_view(x):
    ops.relu_(x.flatten_())
    ops.negate(x.T_)


def _through_a_call(x):
    ops.call(popxl.gir().create_graph(bump, x), x)
    ops.negate(x)


def _by_dependency(x):
    ops.negate(ops.add_(x, ops.exp(x)))


def _in_two_blocks(x):
    with in_sequence():
        x += 1
    with in_sequence():
        ops.negate(x)


def _inside(mode, x):
    with in_sequence(), in_sequence(mode):
        _unordered(x)


def _around(mode, x):
    with in_sequence():
        x += 1
        with in_sequence(mode):
            ops.negate(x), ops.exp(x)
        x += 1


@pytest.mark.parametrize(
    "build, ambiguous",
    [
        (_unordered, True),
        (_through_a_view, True),
        (_through_a_call, True),
        (_in_two_blocks, True),
        (_by_dependency, False),
        (lambda x: ops.call(popxl.gir().create_graph(_unordered, x), x), True),
        (lambda x: _inside(True, x), False),
        (lambda x: _inside(False, x), True),
        (lambda x: _around(False, x), False),
        (lambda x: _around("pass", x), True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*passes that by value")
def test_a_write_must_be_ordered_against_other_uses(build, ambiguous):
    ir = popxl.Ir()
    with ir.main_graph:
        build(popxl.variable([1.0]))
    refused = pytest.raises(popart_exception, match=r"^Inplacing ambiguity detected\..*graphs.py")
    if build is _through_a_call:  # The SDK does not see that write.
        refused = pytest.warns(PortabilityWarning, match="does not notice")
    with refused if ambiguous else contextlib.nullcontext():
        popxl.Session(ir, "ipu_model")
    ir._pb_ir.getSessionOptions().enableInplaceAmbiguityChecking = False
    popxl.Session(ir, "ipu_model")


def test_an_exchange_holds_only_transfers():
    with program():
        buffer = popxl.remote_buffer((2,), popxl.float32, 2)
        with io_tile_exchange():
            ops.remote_store(buffer, 1, ops.remote_load_(buffer, 0, ops.init((2,), popxl.float32)))
        with io_tile_exchange(verify_overlap=False):
            ops.exp(ops.remote_load(buffer, 0))
        with pytest.raises(RuntimeError, match="exp"), io_tile_exchange():
            ops.exp(ops.remote_load(buffer, 0))
