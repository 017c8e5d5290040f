import numpy as np
import popxl
import popxl_addons as addons
import pytest
from addons_programs import Dense, assert_close, program, random, run, spec, store
from popxl import ops
from popxl_addons.layers import Linear


class Parent(addons.Module):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.second = Linear(2, bias=False)
        self.layers = addons.Module.from_list([Linear(3), Linear(4)])

    def build(self, x, scale=1.0):
        gain = self.add_variable_input("gain", lambda: np.ones((), np.float32))
        for layer in self.layers:
            x = layer(x)
        return self.second(x) * gain * scale


class Stack(addons.Module):
    def build(self, x, weights, biases):
        factories, graph = Dense(weights, biases).create_graph(x)
        for k in range(len(weights)):
            (x,) = graph.bind(self.add_variable_inputs(k, factories)).call(x)
        return x


def test_children_are_named_in_assignment_order_and_inputs_in_creation_order():
    with program():
        module = Parent()
        for _ in range(2):
            factories, graph = module.create_graph(spec(1, 5))
    layers = [f"layers.{k}.{name}" for k in "01" for name in ("weight", "bias")]
    assert factories.keys_flat() == graph.args.keys_flat() == ["second.weight", *layers, "gain"]
    names = ["x", "gain", "0/weight", "0/bias", "1/weight", "1/bias", "second/weight"]
    assert [t.name for t in graph.graph.inputs] == names
    assert module.layers[1] is module.layers.get(1)


def test_layers_share_a_graph_and_draw_successive_weights(device):
    x, weights, biases = random(2, 4), random(3, 4, 4), random(3, 4)
    with program() as ir:
        factories, graph = Stack().create_graph(spec(2, 4), weights, biases)
        streams = store(*graph.bind(factories.init()).call(popxl.constant(x)))
    for w, b in zip(weights, biases):
        x = np.tanh(x @ w + b)
    assert_close(run(ir, device, streams)[0], x)


def test_repeated_names_are_refused_as_in_the_sdk():
    class Twice(Parent):
        def build(self, x):
            return self.second(self.second(x))

    with program():
        with pytest.raises(ValueError, match="'weight' already exists"):
            Twice().create_graph(spec(1, 2))
        with pytest.raises(ValueError, match="'second' already exists"):
            Parent().second = Linear(1)
        stack, args = Stack(), (spec(2, 4), random(1, 4, 4), random(1, 4))
        stack.create_graph(*args)
        with pytest.raises(ValueError, match="'0' already exists"):
            stack.create_graph(*args)


def test_a_child_keeps_its_by_reference_argument(device):
    class Increment(addons.Module):
        def build(self, total: popxl.TensorByRef):
            total += 1

    with program() as ir:
        parent = addons.Module()
        parent.child = Increment()
        total = popxl.variable(2.0)
        parent.child.create_graph(total)[1].call(total)
        streams = store(total)
    assert run(ir, device, streams) == [3]


def test_cache_reuses_graphs_for_like_arguments():
    with program():
        module = Parent(cache=True)
        factories, graph = module.create_graph(spec(1, 5))
        same_factories, same = module.create_graph(scale=1.0, x=ops.init((1, 5), popxl.float32))
        assert same.graph is graph.graph
        assert same.args.to_dict() == graph.args.to_dict()
        assert same_factories.to_dict() == factories.to_dict()
        assert module.create_graph(spec(2, 5))[1].graph is not graph.graph
        assert module.create_graph(spec(1, 5), 2.0)[1].graph is not graph.graph
    with program():
        assert module.create_graph(spec(1, 5))[1].graph is not graph.graph


def test_function_traces_once_and_orders_keywords_by_signature(device):
    traced = []

    @addons.function
    def subtract(a, b):
        traced.append(a)
        return a - b

    with program() as ir:
        five, two = popxl.variable(5.0), popxl.variable(2.0)
        streams = store(*subtract(b=two, a=five), *subtract(two, five))
    assert run(ir, device, streams) == [3, -3]
    assert len(traced) == 1


def test_call_module_adopts_variables(device):
    x, w, b = random(2, 4), random(1, 4, 3), random(1, 3)

    class Caller(addons.Module):
        def build(self, x):
            return self.call_module(Dense(w, b))(x=x)

    with program() as ir:
        factories, graph = Caller().create_graph(spec(2, 4))
        streams = store(*graph.bind(factories.init()).call(popxl.constant(x)))
    assert factories.keys_flat() == ["Dense.w", "Dense.b"]
    assert_close(run(ir, device, streams)[0], np.tanh(x @ w[0] + b[0]))


def test_binding_ignores_unmatched_names_and_args_take_precedence(device):
    with program() as ir:
        bare = ir.create_graph(lambda x, a, b: x + 10 * a + 100 * b, spec(), spec(), spec())
        _, a, b = bare.inputs
        graph = addons.GraphWithNamedArgs(bare, addons.NamedTensors(a=a, b=b))
        two, three = popxl.variable(2.0), popxl.variable(3.0)
        bound = graph.bind(addons.NamedTensors(a=two, surplus=three))
        streams = store(*bound.bind({b: three}).call(1), *bound.call(1, args={a: three, b: two}))
    assert run(ir, device, streams) == [321, 231]
    assert not hasattr(graph, "grad_graph_info")


def test_hand_written_gradients_are_refused():
    class Custom(addons.Module):
        def build_grad(self, dy):
            return dy

    with pytest.raises(NotImplementedError, match="build_grad"):
        Custom()
