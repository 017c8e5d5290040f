import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import assert_close, program, random, run, spec, store
from popxl import ops
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add
from popxl_addons.optimizers.adam import AdamOptimizerStep


@pytest.mark.parametrize("as_tensors", [False, True])
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_scaled_and_clipped_steps_match_adamw(device, as_tensors, weight_decay):
    start, grads = random(2, 3), random(3, 2, 3) * np.float32([3, 0.1, 1])[:, None, None]
    reference = torch.tensor(start, requires_grad=True)
    optimiser = torch.optim.AdamW([reference], 0.1, (0.8, 0.9), 0.01, weight_decay)
    for grad in grads:
        reference.grad = torch.tensor(grad)
        torch.nn.utils.clip_grad_norm_(reference, 1.5)
        optimiser.step()

    with program() as ir:
        settings = {"lr": 0.1, "beta1": 0.8, "beta2": 0.9, "eps": 0.01}
        settings.update(weight_decay=weight_decay, loss_scaling=8.0)
        limit = {"global_norm_max": 1.5}
        leading, trailing = (
            [popxl.constant(v) for v in part.values() if as_tensors] for part in (settings, limit)
        )
        options = {k: spec() if as_tensors else v for k, v in {**settings, **limit}.items()}
        w = popxl.variable(start)
        factories, step = AdamOptimizerStep().create_graph(
            w, w, first_order_dtype=popxl.float32, global_norm=spec(), **options
        )
        bound = step.bind(factories.init())
        for grad in grads:
            scaled = popxl.constant(grad * 8)
            bound.call(w, scaled, *leading, ops.sqrt(grad_reduce_square_add(scaled, 8)), *trailing)
        streams = store(w)
    assert_close(run(ir, device, streams)[0], reference)


def test_without_bias_correction_there_is_no_step(device):
    start, grad = random(4), random(4, seed=1)
    with program() as ir:
        w = popxl.variable(start)
        factories, step = AdamOptimizerStep().create_graph(
            w, w, lr=0.5, weight_decay=0, bias_correction=False
        )
        step.bind(factories.init()).call(w, popxl.constant(grad))
        streams = store(w)
    dtypes = factories.map(lambda f: f.dtype).to_dict()
    assert dtypes == {"first_order": popxl.float16, "second_order": popxl.float32}
    first = (0.1 * grad).astype(np.float16)
    update = (first / (np.sqrt(0.001 * grad**2) + 1e-5)).astype(np.float16)
    assert_close(run(ir, device, streams)[0], start - 0.5 * update)


def test_state_is_sharded_like_the_weight_and_takes_no_memory():
    with program(4) as ir:
        shard = popxl.TensorSpec((6,), popxl.float16, (3, 4))
        module, grouping = AdamOptimizerStep(cache=True), ir.replica_grouping(stride=2)
        factories, graph = module.create_graph(shard, shard, grouping, lr=0.1)
        assert module.create_graph(shard, shard, grouping, lr=0.1)[1].graph is graph.graph
        with pytest.raises(ValueError, match="global_norm_max"):
            module.create_graph(shard, shard, lr=0.1, global_norm=spec())
    assert (factories.second_order.shape, factories.second_order.meta_shape) == ((6,), (3, 4))
    data = factories.second_order.next_data()
    assert (data.shape, data.strides, data.any()) == ((2, 3, 4), (0, 0, 0), False)
    assert factories.step.replica_grouping.num_groups == 1


def test_squares_of_half_precision_gradients_do_not_overflow(device):
    with program() as ir:
        _, stream, t = addons.host_load(np.zeros(3), popxl.float16, "grad")
        streams = store(grad_reduce_square_add(t, 1000))
    (total,) = run(ir, device, streams, {stream: np.float16([1000, 2000, -3000])})
    assert total.dtype == np.float32
    assert_close(total, 14)


def test_the_defaults_are_adamw_with_a_float16_first_moment(device):
    start, grad = random(8), random(8, seed=1) * 1e-2
    reference = torch.tensor(start, requires_grad=True)
    reference.grad = torch.tensor(grad)
    torch.optim.AdamW([reference], 0.1, (0.9, 0.999), 1e-5, 0.01).step()
    with program() as ir:
        w = popxl.variable(start)
        factories, graph = AdamOptimizerStep().create_graph(w, w, lr=0.1)
        state = factories.init()
        assert graph.bind(state).call(w, popxl.constant(grad)) == ()
        streams = store(w, state.step, state.first_order)
    found, step, first = run(ir, device, streams)
    assert (step, step.dtype, first.dtype) == (1, np.float32, np.float16)
    # The update is near 1, and float16 rounds the moment from which it comes by 2**-11.
    np.testing.assert_allclose(found, reference.detach(), rtol=0, atol=0.1 * 2**-11)
