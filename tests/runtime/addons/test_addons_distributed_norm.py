import numpy as np
import popart
import popxl
import popxl_addons as addons
import pytest
import torch
import torch.nn.functional as F
from addons_programs import per_replica, program, random, spec, store
from popxl_addons.layers.layer_norm_distributed import LayerNormDistributed
from popxl_addons.ops.layer_norm_distributed import layer_norm_distributed
from popxl_addons.testing_utils import TensorInput, run_module

pytestmark = pytest.mark.filterwarnings("error::popxl_torch.PortabilityWarning")


def reference(x, weight, bias, dy):
    """The output and the three gradients, in float64."""
    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, weight, bias)]
    y = F.layer_norm(leaves[0], weight.shape, *leaves[1:], eps=0.3)
    return [t.detach().numpy() for t in (y, *torch.autograd.grad(y, leaves, torch.tensor(dy)))]


@pytest.mark.parametrize("stride, size", [(1, 4), (1, 2), (2, 2), (1, 1)])
# The squares of these halves overflow, and a mean of 1000 would swamp a one-pass variance.
@pytest.mark.parametrize(
    "dtype, scale, shift, tolerance", [(np.float32, 1, 2, 1e-5), (np.float16, 300, 1000, 1e-3)]
)
def test_values_and_gradients_match_pytorch(device, stride, size, dtype, scale, shift, tolerance):
    x, dy = (random(4, 5, 3) * scale + shift).astype(dtype), random(4, 5, 3, seed=1).astype(dtype)
    weight, bias = random(2, size, 3).astype(dtype)
    with program(4) as ir:
        group, own = ir.replica_grouping(stride, size), per_replica(x)
        factories, graph = LayerNormDistributed(group).create_graph(own, eps=0.3)
        variables = factories.init()
        site = graph.bind(variables).call_with_info(own)
        gradient = addons.autodiff(graph)
        saved = gradient.grad_graph_info.inputs_dict(site)
        streams = store(site.outputs[0], *gradient.call(per_replica(dy), args=saved))
    with popxl.Session(ir, device) as session:
        data = {variables.weight: weight.squeeze(), variables.bias: bias.squeeze()}
        session.write_variables_data(data)
        results = session.run()
    assert len(streams) == 4
    for index in range(group.num_groups):
        members = np.equal(group.assignment, index)
        rows, upstream = (np.concatenate(a[members], -1) for a in (x, dy))
        for stream, expected in zip(
            streams, reference(rows, weight.ravel(), bias.ravel(), upstream)
        ):
            found = np.concatenate(results[stream][members], -1)
            assert found.dtype == dtype
            np.testing.assert_allclose(found, expected, atol=tolerance * abs(expected).max())


def test_by_default_the_op_spans_all_replicas(device):
    x, (weight, bias) = random(2, 5, 3) / 100, random(2, 2, 3)
    with program(2) as ir:
        (stream,) = store(layer_norm_distributed(*map(per_replica, (x, weight, bias))))
    with popxl.Session(ir, device) as session:
        found = np.concatenate(session.run()[stream], -1)
    whole = [torch.tensor(np.concatenate(a, -1)) for a in (x, weight, bias)]
    np.testing.assert_allclose(found, F.layer_norm(whole[0], (6,), *whole[1:]), atol=1e-5)


def test_the_layer_starts_as_a_plain_normalisation():
    class Whole(addons.Module):
        def build(self, x):
            self.norm = LayerNormDistributed(popxl.gir().replica_grouping())
            return self.norm(x)

    x = random(5, 6) / 100
    (y,) = run_module(Whole(), TensorInput(x))
    np.testing.assert_allclose(y, F.layer_norm(torch.tensor(x), (6,)), atol=1e-5)


def test_bad_inputs_are_refused():
    rows, row, ints = spec(5, 3), spec(3), spec(3, dtype=popxl.int32)
    with program(2) as ir:
        for error, *specs in [
            (AssertionError, spec(2, 5, 3), row, row),
            (AssertionError, rows, spec(1, 3), row),
            (AssertionError, rows, row, spec(6)),
            (popart.popart_exception, rows, row, spec(3, dtype=popxl.float16)),
            (popart.popart_exception, spec(5, 3, dtype=popxl.int32), ints, ints),
        ]:
            with pytest.raises(error):
                ir.create_graph(layer_norm_distributed, *specs)


def test_equal_gradients_of_the_statistics_are_no_mistake():
    with program(2) as ir:
        x = per_replica(random(2, 5, 3))
        factories, graph = LayerNormDistributed(ir.replica_grouping()).create_graph(x)
        site, gradient = graph.bind(factories.init()).call_with_info(x), addons.autodiff(graph)
        saved = gradient.grad_graph_info.inputs_dict(site)
        (stream,) = store(gradient.call(popxl.constant(np.ones((5, 3))), args=saved)[0])
    with popxl.Session(ir, "ipu_model") as session:
        # Normalised rows sum to zero, whatever the input.
        np.testing.assert_allclose(session.run()[stream], 0, atol=1e-5)
