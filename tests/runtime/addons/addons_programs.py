"""Short ways to build and run the small programs of these tests."""

import contextlib

import numpy as np
import popxl
import popxl_addons as addons
from popxl_addons.patterns import apply_pre_alias_patterns


@contextlib.contextmanager
def program(replicas=1):
    """A new Ir whose main graph is open and runs in creation order."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        yield ir


def run(ir, device, streams, inputs=None):
    with popxl.Session(ir, device) as session:
        results = session.run(inputs or {})
    return [results[stream] for stream in streams]


def store(*tensors):
    return [addons.host_store(t) for t in tensors]


def per_replica(data):
    """A variable with row r of `data` on replica r."""
    return popxl.variable(data, replica_grouping=popxl.gir().replica_grouping(group_size=1))


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def spec(*shape, dtype=popxl.float32):
    return popxl.TensorSpec(shape, dtype)


def assert_close(actual, expected):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def output_and_gradients(device, layer, reference, x, upstream, **options):
    """The layer's output and gradients, with the weights of its PyTorch `reference`."""
    with program() as ir:
        factories, graph = layer.create_graph(spec(*x.shape), **options)
        variables = factories.init()
        site = graph.bind(variables).call_with_info(popxl.constant(x.detach()))
        gradient = addons.autodiff(graph)
        saved = gradient.grad_graph_info.inputs_dict(site)
        streams = store(site.outputs[0], *gradient.call(popxl.constant(upstream), args=saved))
    with popxl.Session(ir, device) as session:
        session.write_variables_data(layer.torch_mapping(variables, reference))
        results = session.run()
    return [results[stream] for stream in streams]


class Dense(addons.Module):
    """`tanh(x @ w + b)`, whose successive variables take successive rows of the given data."""

    def __init__(self, weights, biases):
        super().__init__()
        self.weights, self.biases = weights, biases

    def build(self, x):
        w = self.add_variable_input("w", self.weights)
        return popxl.ops.tanh(x @ w + self.add_variable_input("b", self.biases))


def with_gradient(device, fn, x, upstream, *others):
    """`fn(x, *others)` and its gradient with respect to `x`. Row r of each array is replica r's."""
    with program(len(x)) as ir:
        arrays = (x, upstream, *others)
        ins = [per_replica(a if len(a) > 1 else a[0]) for a in arrays]
        graph = ir.create_graph(fn, ins[0], *ins[2:])
        gradient = addons.autodiff(graph, grads_required=graph.inputs[:1])
        site = popxl.ops.call_with_info(graph, ins[0], *ins[2:])
        (grad,) = gradient.call(ins[1], args=gradient.grad_graph_info.inputs_dict(site))
        streams = store(site.outputs[0], grad)
    apply_pre_alias_patterns(ir)
    return run(ir, device, streams)
