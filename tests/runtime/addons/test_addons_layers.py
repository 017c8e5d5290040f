from statistics import NormalDist

import numpy as np
import popart
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import (
    assert_close,
    output_and_gradients,
    per_replica,
    program,
    random,
    spec,
    store,
)
from popxl_addons.layers import Embedding, LayerNorm, Linear
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce_identical_inputs
from popxl_addons.testing_utils import TensorInput, ops_of_type, run_module


@pytest.mark.parametrize(
    ("make", "make_reference", "options"),
    [
        (lambda: Linear(4), lambda: torch.nn.Linear(6, 4), {}),
        (lambda: Linear(4, bias=False), lambda: torch.nn.Linear(6, 4, bias=False), {}),
        (LayerNorm, lambda: torch.nn.LayerNorm(6, eps=0.1), {"eps": 0.1}),
    ],
)
def test_values_and_gradients_match_pytorch(device, make, make_reference, options):
    layer, reference = make(), make_reference()
    for parameter in reference.parameters():
        parameter.data = torch.from_numpy(random(*parameter.shape, seed=parameter.ndim))
    x = torch.tensor(random(3, 6), requires_grad=True)
    y = reference(x)
    dy = random(*y.shape, seed=1)
    y.backward(torch.from_numpy(dy))

    results = output_and_gradients(device, layer, reference, x, dy, **options)
    grads = [p.grad.T if p.ndim == 2 else p.grad for p in reference.parameters()]
    assert len(results) == 2 + len(grads)
    for actual, expected in zip(results, [y, x.grad, *grads]):
        assert_close(actual, expected)


def test_embedding_shards_sum_to_the_whole_table(device):
    table, ids = random(64, 3), np.array([0, 31, 32, 39, 5], np.int32)
    with program(2) as ir:
        layer = Embedding(popxl.float32, 40, 3, replica_grouping=ir.replica_grouping(group_size=1))
        local_ids = per_replica(ids - layer.offsets[:, None])
        factories, graph = layer.create_graph(local_ids)
        variables = factories.init()
        (stream,) = store(*graph.bind(variables).call(local_ids))
    with popxl.Session(ir, device) as session:
        session.write_variable_data(variables.weight, addons.shard(table, 2, 0))
        assert_close(session.run()[stream].sum(0), table[ids])


def test_embedding_shards_are_multiples_of_sixteen():
    sizes = [Embedding.get_vocab_shard_size(50400, n) for n in (1, 4, 16)]
    assert sizes == [50400, 12608, 3152]
    assert Embedding.get_offsets(33, 2).tolist() == [0, 32]


def test_initial_weights_are_a_truncated_normal_from_the_global_generator():
    def draw():
        np.random.seed(0)
        with program():
            factories, _ = Linear(30).create_graph(spec(1, 20))
        assert not factories.bias.next_data().any()
        return factories.weight.next_data()

    weight = draw()
    assert np.array_equal(weight, draw())
    # SciPy takes the quantile of one uniform draw for each element.
    np.random.seed(0)
    normal, uniform = NormalDist(0, 0.02), np.random.uniform(size=(2, *weight.shape))[1]
    low, high = normal.cdf(-0.04), normal.cdf(0.04)
    expected = np.vectorize(normal.inv_cdf)(low + (high - low) * uniform)
    np.testing.assert_allclose(weight, expected, rtol=1e-6)


def test_layer_norm_refuses_a_batch_axis():
    with program(), pytest.raises(ValueError, match=r"\(2, 3, 4\)"):
        LayerNorm().create_graph(spec(2, 3, 4))


def test_layer_norm_flattens_a_weight_of_several_axes():
    reference, x = torch.nn.LayerNorm((2, 3)), random(4, 2, 3)
    reference.weight.data, reference.bias.data = torch.from_numpy(random(2, 2, 3))
    (y,) = run_module(
        LayerNorm(),
        TensorInput(x.reshape(4, 6)),
        weights=lambda variables: LayerNorm.torch_mapping(variables, reference),
    )
    assert_close(y, reference(torch.from_numpy(x)).flatten(1))


def test_run_module():
    x, w = random(2, 3), random(3, 4)
    (y,) = run_module(Linear(4), TensorInput(x), weights=lambda variables: {variables.weight: w})
    assert_close(y, x @ w)
    with pytest.raises(ValueError, match="by position"):
        run_module(Linear(4), x=TensorInput(x))


def test_variables_take_the_inputs_dtype_and_the_layers_grouping():
    with program(4) as ir:
        group, x = ir.replica_grouping(stride=2), spec(2, 6, dtype=popxl.float16)
        linear, _ = Linear(3, replica_grouping=group).create_graph(x)
        norm, _ = LayerNorm().create_graph(x)
        table, _ = Embedding(popxl.float16, 5, 3).create_graph(spec(2, dtype=popxl.int32))
    leaves = [*linear.values(), *norm.values(), table.weight]
    assert {factory.dtype for factory in leaves} == {popxl.float16}
    assert [f.next_data().shape for f in leaves] == [(2, 6, 3), (2, 3), (6,), (6,), (16, 3)]
    assert (norm.weight.next_data() == 1).all() and not norm.bias.next_data().any()


def test_run_module_takes_a_dtype_and_applies_no_patterns():
    class Opening(addons.Module):
        def build(self, x, factor, split=False):
            return replicated_all_reduce_identical_inputs(x) if split else x * factor, x

    found = run_module(Opening(), TensorInput(np.ones(2), popxl.float16), 3)
    assert [(y.dtype, y.tolist()) for y in found] == [(np.float16, [3, 3]), (np.float16, [1, 1])]
    with pytest.raises(popart.popart_exception, match="apply_pre_alias_patterns"):
        run_module(Opening(), TensorInput(np.ones(2)), 3, split=True)


def test_ops_of_type_counts_instances():
    assert ops_of_type([1, "a", 2], int) == 2
