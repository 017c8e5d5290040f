"""Modules that write their own gradient, in `build_grad`."""

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import Dense, assert_close, program, random, run, spec, store
from popxl import ops
from popxl_addons.module import create_grad_graph_info

from popxl_torch import PortabilityWarning

pytestmark = pytest.mark.filterwarnings("error::popxl_torch.PortabilityWarning")

X, DY = random(5, 3), random(5, 3, seed=1)
W, B = random(2, 3, 3), random(2, 3)


class Written(addons.Module):
    """`tanh(x @ w + b)`, whose input's gradient is `twist` times the true one."""

    def __init__(self, twist=1.0, **kwargs):
        super().__init__(**kwargs)
        self.twist = twist

    def build(self, x):
        w = self.add_variable_input("w", lambda: W[0])
        y = ops.tanh(x @ w + self.add_variable_input("b", lambda: B[0]))
        self.aux.update(x=x, w=w, slope=1 - y * y, twist=self.twist)
        return y

    def build_grad(self, dy):
        dz = dy * self.aux["slope"]
        self.var_grad["b"] = ops.sum(dz, 0)
        self.var_grad["w"] = self.aux["x"].T @ dz
        return dz @ self.aux["w"].T * self.aux["twist"]


class Outer(addons.Module):
    """A plain layer and then `inner`, which `way` calls."""

    def __init__(self, inner, way):
        super().__init__()
        self.first, self.inner = Dense(W[1:], B[1:]), [inner]
        self.way = way

    def build(self, x):
        return self.way(self, self.inner[0], self.first(x))


def called(parent, module, x, **options):
    return parent.call_module(module, "inner", **options)(x)[0]


def inlined(parent, module, x):
    parent.child = module
    return module(x)


def bound(parent, module, x):
    factories, graph = module.create_graph(x)
    return graph.bind(parent.add_variable_inputs("inner", factories)).call(x)[0]


def reference(plain_layers, twist):
    """PyTorch's output, and the gradients of the input and of each layer's weight and bias."""
    rows = [1] * plain_layers + [0]
    leaves = [
        torch.tensor(a, requires_grad=True) for a in (X, *(p[k] for k in rows for p in (W, B)))
    ]
    h = leaves[0]
    for k, w, b in zip(rows, leaves[1::2], leaves[2::2]):
        if k == 0:
            h = h.clone()
            h.register_hook(lambda grad: grad * twist)
        h = torch.tanh(h @ w + b)
    return [h, *torch.autograd.grad(h, leaves, torch.tensor(DY))]


def check(device, make, differentiate, expected, prepare=lambda graph: graph):
    with program() as ir:
        factories, graph = make().create_graph(spec(*X.shape))
        graph = prepare(graph)
        gradient = differentiate(graph)
        site = graph.bind(factories.init()).call_with_info(popxl.constant(X))
        grads = gradient.call(popxl.constant(DY), args=gradient.grad_graph_info.inputs_dict(site))
        streams = store(site.outputs[0], *grads)
    assert len(streams) == len(expected)
    for actual, wanted in zip(run(ir, device, streams), expected):
        assert_close(actual, wanted)


@pytest.mark.parametrize(
    "twist, differentiate, effective",
    [
        (1, lambda g: g.autodiff(), 1),
        (-3, lambda g: g.autodiff(), -3),
        (-3, lambda g: g.autodiff(method="build_grad"), -3),
        (-3, lambda g: g.from_module.create_grad_graph(g), -3),
        (-3, lambda g: (g.autodiff(), g.autodiff(force=True))[1], -3),
        (-3, lambda g: addons.recompute_graph(g.autodiff()), -3),
        (-3, lambda g: g.autodiff(method="autodiff"), 1),
        (-3, addons.autodiff, 1),
    ],
)
def test_the_method_decides_which_gradient_is_used(device, twist, differentiate, effective):
    check(device, lambda: Written(twist), differentiate, reference(0, effective))


def test_a_copy_has_its_own_saved_tensors(device):
    check(device, lambda: Written(2), lambda g: g.autodiff(), reference(0, 2), lambda g: g.copy())


def test_gradients_follow_the_required_order(device):
    def differentiate(graph):
        return graph.autodiff(grads_required=[graph.args.b, graph.graph.inputs[0]])

    y, dx, _, db = reference(0, 2)
    check(device, lambda: Written(2), differentiate, [y, db, dx])


@pytest.mark.parametrize("differentiate", [lambda g: g.autodiff(), addons.autodiff])
@pytest.mark.parametrize("way", [called, inlined, bound])
def test_a_called_modules_gradient_is_used_at_any_depth(device, way, differentiate):
    check(device, lambda: Outer(Outer(Written(-3), called), way), differentiate, reference(2, -3))


def test_call_module_can_pass_over_the_written_gradient(device):
    def way(*args):
        return called(*args, autodiff="autodiff")

    check(device, lambda: Outer(Written(-3), way), addons.autodiff, reference(1, 1))


def test_a_cached_module_is_called_twice(device):
    def way(parent, module, x):
        parent.call_module(module, "unused")(x)
        return called(parent, module, x)

    def differentiate(graph):
        used = [t for t in graph.graph.inputs if not t.name.startswith("unused")]
        return graph.autodiff(grads_required=used)

    check(device, lambda: Outer(Written(2, cache=True), way), differentiate, reference(1, 2))


def test_call_module_selects_tensors_by_functions_of_the_graph(device):
    class Rounded(addons.Module):
        """Passes the gradient straight through a rounding, to both terms."""

        def build(self, a, count, b):
            return count + 1, ops.floor(a + b)

        def build_grad(self, dy):
            return dy, dy

    class Caller(addons.Module):
        def build(self, x):
            call = self.call_module(
                Rounded(),
                grads_provided=lambda g: g.graph.outputs[1:],
                grads_required=lambda g: g.graph.inputs[::2],
            )
            return call(x, popxl.constant(1), x * 2)[1]

    check(device, Caller, addons.autodiff, [np.floor(X + X * 2), 3 * DY])


def test_saved_tensors_become_outputs_once_and_only_if_internal():
    with program():
        factories, graph = Written().create_graph(spec(5, 3))
        site = graph.bind(factories.init()).call_with_info(popxl.constant(X))
        (y,) = graph.graph.outputs
        graph.autodiff()
        graph.autodiff(force=True)
        with pytest.raises(RuntimeError, match="already differentiated"):
            graph.autodiff()
    assert graph.graph.outputs == (y, graph.aux["slope"]) and len(site.outputs) == 2


@pytest.mark.parametrize("as_mapping", [False, True])
def test_a_gradient_graph_is_described_for_autodiff(device, as_mapping):
    inner = []

    def square(x):
        inner.append(ops.sin(x))
        return x * x

    with program() as ir:
        x = popxl.constant(X)
        forward = ir.create_graph(square, x)
        backward = ir.create_graph(lambda sine, dy: sine * dy, x, x)
        sine, dy = backward.inputs
        ends = {dy: forward.outputs[0]}, {backward.outputs[0]: forward.inputs[0]}
        with pytest.raises(ValueError, match=r"sine.* is paired with no tensor"):
            create_grad_graph_info(ir, forward, backward, *ends, [])
        with pytest.raises(ValueError, match="must both belong"):
            create_grad_graph_info(popxl.Ir(), forward, backward, *ends, inner)
        saved = {sine: inner[0]} if as_mapping else inner
        info = create_grad_graph_info(ir, forward, backward, *ends, saved)
        outer = ir.create_graph(lambda x: ops.call(forward, x)[0], x)
        gradient = addons.autodiff(outer, called_graphs_grad_info={forward: info})
        args = gradient.grad_graph_info.inputs_dict(ops.call_with_info(outer, x))
        streams = store(*gradient.call(popxl.constant(DY), args=args))
    assert_close(run(ir, device, streams)[0], np.sin(X) * DY)


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda module, dx: (dx, dx), r"gradients of \['x'\], but returned 2"),
        (lambda module, dx: None, r"gradients of \['x'\], but returned 0"),
        (lambda module, dx: dx.T, "must have the shape and dtype"),
        (lambda module, dx: (module.var_grad.pop("b"), dx)[1], r"\['b'\] in self.var_grad"),
    ],
)
def test_a_gradient_that_does_not_fit_is_refused(mistake, message):
    class Wrong(Written):
        def build_grad(self, dy):
            return mistake(self, super().build_grad(dy))

    with program(), pytest.raises(ValueError, match=message):
        Wrong().create_graph(spec(5, 3))[1].autodiff()


def test_asking_for_a_gradient_that_is_not_there_is_refused():
    with program():
        _, plain = Dense(W, B).create_graph(spec(5, 3))
        _, written = Written().create_graph(spec(5, 3))
        assert Written().implements_grad_graph and not plain.from_module.implements_grad_graph
        with pytest.raises(NotImplementedError, match="Dense has no build_grad"):
            plain.autodiff(method="build_grad")
        with pytest.raises(ValueError, match="No module made"):
            addons.GraphWithNamedArgs(plain.graph).autodiff(method="build_grad")
        with pytest.raises(ValueError, match="one of"):
            written.autodiff(method="symbolic")
        with pytest.raises(ValueError, match="is not an input"):
            written.autodiff(grads_required=plain.graph.inputs)


def test_inlining_is_refused_by_default():
    with program(), pytest.raises(NotImplementedError, match="call_module"):
        Outer(Written(-3), inlined).create_graph(spec(5, 3))


def test_inlining_may_warn_and_run_with_the_plain_gradient(device):
    def make():
        return Outer(Written(-3, grad_inlining_error="warn"), inlined)

    with pytest.warns(PortabilityWarning, match="inline.*call_module") as caught:
        check(device, make, addons.autodiff, reference(1, 1))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_module_may_use_the_name_aux_for_a_child():
    module = Outer(Dense(W, B), lambda parent, inner, x: parent.aux(x))
    module.aux = module.inner[0]
    with program():
        factories, _ = module.create_graph(spec(5, 3))
    assert "aux.w" in factories
