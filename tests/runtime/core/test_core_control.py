"""What a call, a loop or a conditional says about its site, and gradients through conditionals."""

import popxl
import pytest
import torch
from core_programs import assert_close, evaluate, program, random, spec
from popart import popart_exception
from popxl import TensorByRef, ops
from popxl.transforms import ExpectedConnectionType, autodiff

MATRIX = spec(3, 3)
X, W, SEED = (random(3, 3, seed=seed) for seed in range(3))


def test_a_call_flattens_one_level_and_makes_constants(device):
    with program() as ir:
        x = popxl.variable([1.0, 2.0], popxl.float16)
        graph = ir.create_graph(lambda a, b, c, d: a + b * c + d, x, x, spec(dtype=x.dtype), x)
        site = ops.call_with_info(
            graph, (x, [3, 4]), 2, inputs_dict={graph.inputs[3]: X[0, :2] * 0}
        )
        assert [type(t) for t in site.inputs] == [popxl.Variable, *[popxl.Constant] * 3]
        assert evaluate(ir, device, *site.outputs)[0].tolist() == [7, 10]


def test_a_site_prefers_inputs_and_the_first_of_them():
    with program() as ir:
        x = popxl.variable(X)
        graph = ir.create_graph(lambda a, b: b, x, x)
        site = ops.call_with_info(graph, x, x)
        assert site.graph_to_parent(graph.outputs[0]) is x is not site.parent_output(0)
        assert site.parent_to_graph(x) is graph.inputs[0]
        converters = [getattr(site, name) for name in dir(site) if name.endswith("put_index")]
        assert [convert(1) for convert in converters] == [1] * 4
        with graph:
            popxl.graph_output(-graph.inputs[0])
        assert site.graph_to_parent(graph.outputs[1]) is site.outputs[1]
        with pytest.raises(ValueError):
            site.parent_to_graph(site.outputs[0])


def test_calls_refuse_inputs_that_do_not_line_up():
    with program() as ir:
        x = popxl.variable(X)
        graph = ir.create_graph(ops.add, x, x)
        wide = ir.create_graph(lambda a: (a, a), x)
        for call in (
            lambda: ops.call(graph, x),
            lambda: ops.call(graph, x, x, x),
            lambda: ops.call(graph, x, x, inputs_dict={graph.inputs[0]: x}),
            lambda: ops.call(graph, x, inputs_dict={x: x}),
            lambda: ops.call(graph, x, graph.inputs[1]),
            lambda: ops.call(ir.main_graph),
            lambda: ops.repeat(graph, -1, x, -x),
            lambda: ops.repeat(wide, 2, x),
            lambda: ops.conditional(popxl.constant(True), graph, wide, [x, x], [x]),
        ):
            with pytest.raises(ValueError):
                call()
        with graph, pytest.raises(ValueError, match="itself"):
            ops.call(graph, graph.inputs)
        with pytest.raises(popart_exception, match="by position"):
            ops.repeat(ir.create_graph(ops.sum, x), 2, x)
        with pytest.raises(popart_exception, match="outputs"):
            ops.conditional(~x[0, 0], graph, ir.create_graph(ops.sum, x), [x, x], [x])


def test_a_loop_site_is_shifted_by_its_wrapper(device):
    def body(total, step, rounds):
        rounds += 1
        return total + step

    with program() as ir:
        given = total, _, rounds = [popxl.variable(n) for n in (1, 10, 0)]
        graph = ir.create_graph(body, *given)
        site = ops.repeat_with_info(graph, 3, given)
        wrapper = site.called_graph
        assert wrapper.called_graphs == [graph] and len(wrapper.outputs) == 2
        assert [t.dtype for t in wrapper.inputs[:2]] == [popxl.int32, popxl.bool]
        assert [site.graph_to_parent(t) for t in wrapper.inputs[2:]] == given == list(site.inputs)
        assert site.parent_to_graph(total) is wrapper.inputs[2] and site.parent_input(2) is total
        assert site.graph_to_parent(wrapper.outputs[1]) is site.parent_output(0)
        assert (site.graph_to_parent_output_index(1), site.parent_to_graph_output_index(0)) == (
            0,
            1,
        )
        site.set_parent_input_modified(rounds)
        assert evaluate(ir, device, *site.outputs, rounds) == [31, 3]


def test_a_conditional_site_covers_both_branches():
    def writer(t: TensorByRef):
        return t

    with program() as ir:
        flag, (a, b, c) = popxl.variable(True), map(popxl.variable, (X, W, SEED))
        then, otherwise = ir.create_graph(ops.add, a, b), ir.create_graph(ops.exp, c)
        named = {otherwise.inputs[0]: c}
        site = ops.conditional_with_info(flag, then, otherwise, [a, b], else_inputs_dict=named)
        assert site.called_graph == (then, otherwise) and site.inputs == (flag, a, b, c)
        inner = then.inputs + otherwise.inputs
        assert tuple(map(site.graph_to_parent, inner)) == (a, b, c)
        assert tuple(map(site.parent_to_graph, (a, b, c))) == inner
        assert site.graph_to_parent(otherwise.outputs[0]) is site.parent_output(0)
        assert [site.graph_to_parent_input_index(0, flag) for flag in (True, False)] == [1, 3]
        assert [site.parent_to_graph_input_index(idx) for idx in (1, 2, 3)] == [0, 1, 0]
        assert [site.is_parent_index_in_then_branch(i) for i in (0, 2, 3)] == [False, True, False]
        with pytest.raises(NotImplementedError):
            site.set_parent_input_modified(a)
        with pytest.raises(NotImplementedError):
            ops.conditional(flag, otherwise, ir.create_graph(writer, a), [a], [a])


@pytest.mark.parametrize("outer, inner", [(True, True), (True, False), (False, True)])
def test_gradients_pass_through_nested_conditionals(device, outer, inner):
    def reference(x, w):
        if not outer:
            return (x.exp() * 2).sin() * x
        return ((x @ w).tanh().sin() if inner else w.cos() * w).exp() * w * x

    with program() as ir:
        layer = ir.create_graph(lambda x, w: ops.tanh(x @ w), MATRIX, MATRIX)
        calling = ir.create_graph(lambda x, w: ops.sin(ops.call(layer, x, w)[0]), MATRIX, MATRIX)
        cosine = ir.create_graph(lambda a, b: ops.cos(a) * b, MATRIX, MATRIX)
        sine = ir.create_graph(lambda x: ops.sin(ops.exp(x) * 2), MATRIX)

        def choose(x, w, flag):
            return ops.exp(ops.conditional(flag, calling, cosine, [x, w], [w, w])[0]) * w

        x, w, *flags = map(popxl.variable, (X, W, outer, inner))
        choosing = ir.create_graph(choose, x, w, flags[1])
        model = ir.create_graph(
            lambda x, w, a, b: ops.conditional(a, choosing, sine, [x, w, b], [x])[0] * x,
            x,
            w,
            *flags,
        )
        site = ops.call_with_info(model, x, w, flags)
        info = autodiff(model, grads_required=model.inputs[:2])
        assert {len(branch.outputs) for branch in (calling, cosine, sine, choosing)} == {1}
        back = ops.call(info.graph, popxl.constant(SEED), inputs_dict=info.inputs_dict(site))
        actual = evaluate(ir, device, *back)
    leaves = [torch.tensor(array, requires_grad=True) for array in (X, W)]
    (reference(*leaves) + 0 * leaves[1]).backward(torch.tensor(SEED))
    for gradient, leaf in zip(actual, leaves):
        assert_close(gradient, leaf.grad)


def test_a_branch_that_is_differentiated_alone_recomputes(device):
    with program() as ir:
        x, seed = popxl.variable(X), popxl.constant([1, 2], popxl.uint32)
        then = ir.create_graph(lambda t, seed: ops.sin(ops.dropout(t, seed, 0.5)), x, seed)
        otherwise = ir.create_graph(ops.negate, x)
        site = ops.conditional_with_info(popxl.variable(True), then, otherwise, [x, seed], [x])
        info = autodiff(then, grads_required=then.inputs[:1])
        assert len(then.outputs) == 1 and set(info.inputs[1:]) == set(then.inputs)
        back = ops.call(info.graph, popxl.constant(SEED), inputs_dict=info.inputs_dict(site))
        y, dx = evaluate(ir, device, *site.outputs, *back)
    assert 0 < (y == 0).sum() < 9
    assert_close(dx, (y != 0) * 2 * SEED * torch.tensor(2 * X).cos().numpy())


def test_a_branch_cannot_load_again_what_its_gradient_needs():
    with program() as ir:
        stream, x = popxl.h2d_stream((3, 3), popxl.float32), popxl.variable(X)
        branch = ir.create_graph(lambda t: t * ops.host_load(stream), x)
        ops.conditional(popxl.variable(True), branch, branch, [x], [x])
        with pytest.raises(popart_exception, match="Move the transfer out"):
            autodiff(branch)


def test_gradients_come_in_the_order_given_and_saved_values_by_id():
    def model(z, a, unused):
        return ops.exp(z * a) * a, ops.negate(unused), ops.tanh(z)

    with program() as ir:
        graph = ir.create_graph(model, MATRIX, spec(3), MATRIX)
        provided, required = graph.outputs[::-1], graph.inputs[1::-1]
        info = autodiff(graph, provided, required)
        kinds = [c.connection_type is ExpectedConnectionType.FwdGrad for c in info.expected_inputs]
        assert kinds == [True] * 3 + [False] * 3 and info.inputs[:3] == provided
        assert [t.id for t in info.inputs[3:]] == sorted(t.id for t in info.inputs[3:])
        assert info.outputs == required and [t.shape for t in info.graph.outputs] == [(3,), (3, 3)]
        assert [t.spec for t in info.graph.inputs] == [t.spec for t in info.inputs]
        grown = graph.outputs
        assert len(grown) == 4 and autodiff(graph).inputs[:4] == grown
        site = ops.call_with_info(info.graph, [ops.init(**t.spec) for t in info.inputs])
        assert info.fwd_graph_ins_to_grad_parent_outs(site) == dict(zip(required, site.outputs))


def test_returned_gradient_graphs_serve_callers_that_need_other_inputs(device):
    with program() as ir:
        x, w = popxl.variable(X), popxl.variable(W)
        inner = ir.create_graph(ops.mul, x, w)
        first, second = (ir.create_graph(lambda *ts: ops.call(inner, ts), x, w) for _ in range(2))
        infos = autodiff(first, grads_required=first.inputs[:1], return_all_grad_graphs=True)
        assert infos[inner].outputs == inner.inputs
        info = autodiff(second, None, second.inputs[1:], called_graphs_grad_info=infos)
        assert info.graph.called_graphs == [infos[inner].graph]
        saved = info.inputs_dict(ops.call_with_info(second, x, w))
        (dw,) = evaluate(ir, device, *ops.call(info.graph, popxl.constant(SEED), inputs_dict=saved))
    assert_close(dw, SEED * X)


@pytest.mark.parametrize(
    "run",
    [
        lambda graph, t: ops.repeat(graph, 2, t),
        lambda graph, t: ops.conditional(popxl.constant(True), graph, graph, [t], [t]),
    ],
)
def test_a_writer_in_any_callee_stops_autodiff(run):
    with program() as ir:
        writer = ir.create_graph(ops.relu_, MATRIX)
        with pytest.raises(popart_exception, match=r"^The graph relu__subgraph.* modifying op"):
            autodiff(ir.create_graph(lambda t: t + run(writer, t)[0], MATRIX))
