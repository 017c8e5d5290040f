import dataclasses

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import Dense, assert_close, program, random, run, spec, store
from popxl import ops
from popxl_addons import graph_cache
from popxl_addons.layers import Linear
from popxl_addons.module import NameScopeMeta

from popxl_torch import PortabilityWarning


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


class Scale(addons.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, x):
        return x * self.factor


def test_a_cache_tells_modules_apart_by_their_hashes():
    class Hashed(Scale):
        def __hash__(self):
            return hash(self.factor)

    with program():
        cache, x = addons.GraphCache(), spec(2)
        first, same, other = (cache.create_graph(Hashed(factor), x) for factor in (2, 2, 3))
        # Each of these is garbage at once, unless the cache keeps its address from being reused.
        plain = [cache.create_graph(Scale(factor), x) for factor in range(20)]
    assert first is same and first is not other
    assert len(set(plain)) == 20


@pytest.mark.parametrize("hint", [addons.disable_fc_pass, addons.enable_fc_pass])
def test_a_planning_hint_takes_an_ir_and_changes_no_value(device, hint):
    a, b = random(2, 3), random(3, 4)
    with program() as ir:
        streams = store(popxl.variable(a) @ popxl.variable(b))
    hint(ir)
    assert_close(run(ir, device, streams)[0], a @ b)
    with pytest.raises(TypeError, match=r"whole popxl\.Ir"):
        hint(ir.main_graph)


def test_inputs_follow_the_signature_and_other_arguments_are_fixed(device):
    class Mixed(addons.Module):
        def build(self, a, scale, b, absent=None):
            w = self.add_variable_input("w", lambda: np.float32(100))
            return a * scale - b + w

    with program() as ir:
        factories, graph = Mixed().create_graph(b=spec(), absent=None, scale=10, a=spec())
        streams = store(*graph.bind(factories.init()).call(2, 3))
    assert [t.name for t in graph.graph.inputs] == ["a", "b", "w"]
    assert run(ir, device, streams) == [117]


def test_only_attributes_register_and_a_list_has_no_build():
    module = addons.Module()
    module.plain = [Linear(2)]
    assert isinstance(addons.Module, NameScopeMeta) and isinstance(module, popxl.Module)
    with program():
        module.build = lambda x: module.plain[0](x)
        assert module.create_graph(spec(1, 2))[0].keys_flat() == []
        with pytest.raises(NotImplementedError):
            addons.Module.from_list([Linear(2)])(ops.init((1, 2), popxl.float32))


def test_adopted_variables_keep_their_kind_and_may_be_overwritten():
    class Inner(addons.Module):
        def build(self):
            self.add_variable_input("w", [random(3)])
            self.add_variable_input("w", [random(5)], by_ref=True, overwrite=True)
            self.add_replica_sharded_variable_input("s", [random(2, 2)])

    class Outer(addons.Module):
        def build(self, factories):
            self.inputs = self.add_variable_inputs("deep.er", factories)
            self.add_variable_factory(factories.s, "again")

    with program(2):
        factories, _ = Inner().create_graph()
        outer = Outer()
        adopted, graph = outer.create_graph(factories)
    assert outer.inputs.keys_flat() == ["w", "s"]
    assert adopted.keys_flat() == ["deep.er.w", "deep.er.s", "again"]
    assert adopted.deep.er.w is factories.w
    assert [(t.shape, t.meta_shape) for t in graph.graph.inputs[:2]] == [((5,), ()), ((2,), (2, 2))]
    assert graph.graph._by_ref_inputs == {graph.args.deep.er.w}


def test_a_module_made_from_factories_has_their_inputs(device):
    x, w, b = random(2, 4), random(1, 4, 3), random(1, 3)

    class Reuse(addons.Module):
        def build(self, x, factories):
            self.held = addons.Module.from_variable_factories(factories)
            return x @ self.held.dense.w + self.held.get("dense").b

    with program() as ir:
        tree = addons.NamedVariableFactories(dense=Dense(w, b).create_graph(spec(2, 4))[0])
        factories, graph = Reuse().create_graph(spec(2, 4), tree)
        streams = store(*graph.bind(factories.init()).call(popxl.constant(x)))
    assert factories.keys_flat() == ["held.dense.w", "held.dense.b"]
    assert_close(run(ir, device, streams)[0], x @ w[0] + b[0])


def test_hashes_tell_apart_what_needs_another_graph():
    def fn(x, scale=1):
        return x * scale

    shard = popxl.TensorSpec((2,), popxl.float32, (4,))
    specs = [spec(2), spec(3), spec(2, dtype=popxl.float16), shard]
    assert len({graph_cache.tensor_hash(s) for s in specs}) == 4
    assert graph_cache.argument_hash([spec(2), 1]) == graph_cache.argument_hash([spec(2), 1])
    hashed = graph_cache.get_function_hash
    assert hashed(fn, spec(2)) == hashed(fn, scale=1, x=spec(2)) != hashed(fn, spec(2), 2)
    with pytest.raises(TypeError, match="hashable"):
        graph_cache.argument_hash({1, 2})


def test_a_copy_computes_the_same_and_changes_alone(device):
    x, weights, biases = random(2, 4), random(2, 4, 4), random(2, 4)
    with program() as ir:
        factories, graph = Stack().create_graph(spec(2, 4), weights, biases)
        copy, variables = graph.copy(), factories.init()
        gradient = addons.autodiff(copy).copy()
        assert len(graph.graph.outputs) == 1 < len(copy.graph.outputs)
        assert all(t in copy.graph for t in copy.args.tensors)
        site = copy.bind(variables).call_with_info(popxl.constant(x))
        saved = gradient.grad_graph_info.inputs_dict(site)
        streams = store(site.outputs[0], gradient.call(site.outputs[0], args=saved)[0])
    y = leaf = torch.tensor(x, requires_grad=True)
    for w, b in zip(torch.tensor(weights), torch.tensor(biases)):
        y = torch.tanh(y @ w + b)
    y.backward(y)
    for found, expected in zip(run(ir, device, streams), (y, leaf.grad)):
        assert_close(found, expected)


def test_a_graph_describes_itself():
    with program():
        factories, graph = Linear(3).create_graph(spec(1, 2))
        variables, x, y = factories.init(), popxl.constant(0), popxl.constant(1)
    inner = graph.graph
    assert graph.bind(variables).subgraph_io_map(x, outs=[y]) == dict(
        zip((*inner.inputs, *inner.outputs), (x, variables.weight, variables.bias, y))
    )
    assert "\n  matmul: float32 (1, 3) = matmul(x, weight)  # " in graph.print_schedule()


def test_a_build_from_a_plain_mixin_runs_in_its_name_scope():
    class Shifting:
        def build(self, x):
            return x + self.add_variable_input("shift", [np.zeros(2, np.float32)])

    class Child(Shifting, addons.Module):
        pass

    class Parent(addons.Module):
        def __init__(self):
            super().__init__()
            self.child = Child()

        def build(self, x):
            return self.child(x)

    with program():
        _, graph = Parent().create_graph(spec(2))
    assert graph.args.child.shift.name == "child/shift"


def test_unequal_modules_with_one_hash_keep_their_own_graphs_with_a_warning():
    @dataclasses.dataclass(frozen=True)
    class Scale(popxl.Module):
        factor: int

        def build(self, x):
            return x * self.factor

    assert hash(Scale(-1)) == hash(Scale(-2))
    with program():
        cache = addons.GraphCache()
        first = cache.create_graph(Scale(-1), spec())
        assert cache.create_graph(Scale(-1), spec()) is first
        with pytest.warns(PortabilityWarning, match="one hash"):
            assert cache.create_graph(Scale(-2), spec()) is not first
