"""Gradient graphs of whole programs. Those of single ops are in the table of cases."""

import popxl
import pytest
import torch
from core_programs import assert_close, evaluate, program, random, spec
from popart import popart_exception
from popxl import TensorByRef, ops
from popxl.transforms import ExpectedConnectionType, GradGraphInfo, autodiff

DATA = random(3, 3), random(3, 3, seed=1)
SEED = random(3, 3, seed=2)


def gradients(ir, device, function, required=(0, 1), **options):
    inputs = [popxl.variable(array) for array in DATA]
    graph = ir.create_graph(function, *inputs)
    site = ops.call_with_info(graph, inputs)
    info = autodiff(graph, grads_required=[graph.inputs[i] for i in required], **options)
    back = ops.call_with_info(info.graph, popxl.constant(SEED), inputs_dict=info.inputs_dict(site))
    found = info.fwd_parent_ins_to_grad_parent_outs(site, back)
    return evaluate(ir, device, *(found[inputs[i]] for i in required))


def assert_like_pytorch(actual, function, required=(0, 1)):
    leaves = [torch.tensor(array, requires_grad=True) for array in DATA]
    function(*leaves).backward(torch.tensor(SEED))
    for gradient, index in zip(actual, required):
        assert_close(gradient, leaves[index].grad)


def called(function):
    graph = popxl.gir().create_graph(function, spec(3, 3), spec(3, 3))
    return lambda a, b: ops.call(graph, a, b)[0]


def dense(x, w):
    return (ops.tanh if isinstance(x, popxl.Tensor) else torch.tanh)(x @ w)


def test_calls_nest_and_share_a_graph(device):
    with program() as ir:
        layer = called(dense)
        twice = called(lambda x, w: layer(layer(x, w), w))
        actual = gradients(ir, device, lambda x, w: twice(x, w) * layer(w, w), (1, 0))
    assert_like_pytorch(actual, lambda x, w: dense(dense(x, w), w) * dense(w, w), (1, 0))


@pytest.mark.parametrize("direct_first", [False, True])
def test_callers_at_different_depths_may_need_different_gradients(device, direct_first):
    def model(x, w):
        uses = [lambda: layer(x, w), lambda: swapped(x, w)]
        return ops.add(*(use() for use in uses[:: 1 if direct_first else -1]))

    with program() as ir:
        layer = called(dense)
        swapped = called(lambda x, w: layer(w, x))
        actual = gradients(ir, device, model, [0])
    assert_like_pytorch(actual, lambda x, w: dense(x, w) + dense(w, x), [0])


def test_a_callee_may_return_an_input_and_one_value_twice(device):
    def model(x, w):
        graph = popxl.gir().create_graph(lambda a, b: (a, *[a * b] * 2), x, w)
        a, b, c = ops.call(graph, x, w)
        return a * b + c

    with program() as ir:
        actual = gradients(ir, device, model)
    assert_like_pytorch(actual, lambda x, w: x * x * w + x * w)


def test_the_forward_graph_and_its_call_sites_grow():
    with program() as ir:
        x = popxl.variable(DATA[0])
        graph = ir.create_graph(dense, x, x)
        site = ops.call_with_info(graph, x, x)
        info = autodiff(graph)
        assert len(site.outputs) == len(graph.outputs) == len(ops.call(graph, x, x)) == 2
    first, *saved = info.expected_inputs
    assert first.connection_type is ExpectedConnectionType.FwdGrad
    assert first.fwd_tensor is graph.outputs[0] and info.outputs == graph.inputs
    assert {c.connection_type for c in saved} == {ExpectedConnectionType.Fwd}
    assert list(info.inputs_dict(site)) == list(info.graph.inputs[1:])


def test_supplied_information_is_used_as_it_is(device):
    with program() as ir:
        inner = ir.create_graph(ops.add, spec(3, 3), spec(3, 3))
        info = autodiff(inner)
        custom = ir.create_graph(lambda grad: (grad * 2, grad * 3), spec(3, 3))
        info = GradGraphInfo(custom, inner, info.expected_inputs, info.expected_outputs)
        options = {"called_graphs_grad_info": {inner: info}}
        actual = gradients(ir, device, lambda x, w: ops.call(inner, x, w), **options)
    assert_like_pytorch(actual, lambda x, w: 2 * x + 3 * w)


def test_all_gradient_graphs_can_be_returned():
    with program() as ir:
        outer = ir.create_graph(called(dense), spec(3, 3), spec(3, 3))
        infos = autodiff(outer, return_all_grad_graphs=True)
        assert set(infos) == {outer, *outer.called_graphs}
        assert all(info.forward_graph is graph for graph, info in infos.items())
        with pytest.raises(TypeError):
            infos[outer].inputs_dict(ops.call_with_info(ir.create_empty_graph()))
        with pytest.raises(ValueError):
            autodiff(outer, grads_required=outer.outputs)


def test_flow_stops_without_an_error_where_there_is_another_path(device):
    def model(x, w):
        (looped,) = ops.repeat(popxl.gir().create_graph(ops.negate, x), 2, x)
        return ops.where(ops.greater(x, w), x, w) * x.detach() + w.T_ + looped

    with program() as ir, pytest.warns(UserWarning, match="The gradient stops"):
        actual = gradients(ir, device, model)
    assert_like_pytorch(actual, lambda x, w: x.maximum(w) * x.detach())


def _writes(x: TensorByRef, w):
    return x + w


@pytest.mark.parametrize(
    "model, message",
    [
        (lambda x, w: x * 2, "No gradient reaches w"),
        (lambda x, w: called(ops.add_)(x, w), "contains a modifying op"),
        (lambda x, w: called(_writes)(x, w), "contains a modifying op"),
    ],
)
def test_refusals(model, message):
    with program() as ir, pytest.raises(popart_exception, match=message):
        autodiff(ir.create_graph(model, spec(3, 3), spec(3, 3)))
