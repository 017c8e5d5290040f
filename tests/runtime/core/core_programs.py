"""Short ways to build and run the small programs of these tests."""

import contextlib

import numpy as np
import popxl
from popxl import ops
from popxl_addons.patterns import apply_pre_alias_patterns


@contextlib.contextmanager
def program(replicas=1):
    """A new Ir whose main graph is open and runs in creation order."""
    ir = popxl.Ir(replication=replicas)
    with ir.main_graph, popxl.in_sequence():
        yield ir


def store(t):
    stream = popxl.d2h_stream(t.shape, t.dtype)
    ops.host_store(stream, t)
    return stream


def evaluate(ir, device, *tensors):
    """The tensors' values at the end of one run."""
    with ir.main_graph:
        streams = [store(t) for t in tensors]
    apply_pre_alias_patterns(ir)
    with popxl.Session(ir, device) as session:
        results = session.run()
    return [results[stream] for stream in streams]


def per_replica(data):
    """A variable with row r of `data` on replica r."""
    return popxl.variable(data, replica_grouping=popxl.gir().replica_grouping(group_size=1))


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def spec(*shape, dtype=popxl.float32):
    return popxl.TensorSpec(shape, dtype)


def assert_close(actual, expected, tolerance=1e-5):
    expected = expected.detach().numpy() if hasattr(expected, "detach") else np.asarray(expected)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
