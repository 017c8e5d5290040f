import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import Dense, assert_close, program, random, run, spec, store
from popxl import ops
from popxl.transforms.autodiff import ExpectedConnectionType
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.transforms.autodiff import remap_grad_info

W, B = random(1, 4, 3), random(1, 3)


def reference_gradients(x, dy):
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, W[0], B[0])]
    y = torch.tanh(leaves[0] @ leaves[1] + leaves[2])
    return torch.autograd.grad(y, leaves, torch.from_numpy(dy))


@pytest.mark.parametrize("recompute", [False, True])
def test_accumulators_hold_a_running_mean(device, recompute):
    xs, dys = random(3, 2, 4), random(3, 2, 3)
    with program() as ir:
        factories, graph = Dense(W, B).create_graph(spec(2, 4))
        state_factories, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, grads_required=graph.graph.inputs[:1]
        )
        if recompute:
            gradient = addons.recompute_graph(gradient)
        variables, state = factories.init(), state_factories.init_zero()
        for x, dy in zip(xs, dys):
            site = graph.bind(variables).call_with_info(popxl.constant(x))
            saved = gradient.grad_graph_info.inputs_dict(site)
            (dx,) = gradient.bind(state).call(popxl.constant(dy), args=saved)
        streams = store(dx, state.accum.w, state.accum.b, state.mean_accum_counter)
    assert state_factories.keys_flat() == ["mean_accum_counter", "accum.b", "accum.w"]
    dxs, dws, dbs = map(torch.stack, zip(*map(reference_gradients, xs, dys)))
    for found, expected in zip(run(ir, device, streams), [dxs[-1], dws.mean(0), dbs.mean(0), 3]):
        assert_close(found, expected)


def test_a_gradient_shared_with_an_accumulator_keeps_its_place(device):
    with program() as ir:
        graph = addons.GraphWithNamedArgs(
            ir.create_graph(lambda x, z, b: x + b + z * 3, *[spec()] * 3)
        )
        x, z, b = graph.graph.inputs
        factories, gradient = addons.autodiff_with_accumulation(graph, [b], grads_required=[x, z])
        state = factories.init_zero()
        streams = store(*gradient.bind(state).call(2.0), state.accum.b)
    assert run(ir, device, streams) == [2, 6, 2]


def test_accumulators_take_the_given_groupings():
    with program(2) as ir:
        each = ir.replica_grouping(group_size=1)
        _, graph = Dense(W, B).create_graph(spec(2, 4))
        factories, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, replica_groupings=NamedReplicaGrouping(w=each, surplus=each)
        )
    assert gradient.graph.outputs == ()
    assert factories.replica_groupings.map(lambda g: g.num_groups).to_dict() == {
        "mean_accum_counter": 1,
        "accum.b": 1,
        "accum.w": 2,
    }


def test_a_recomputed_gradient_serves_a_calling_graph(device):
    x, dy = random(2, 4), random(2, 3)
    with program() as ir:
        factories, inner = Dense(W, B).create_graph(spec(2, 4))
        info = addons.recompute_graph(addons.autodiff(inner)).grad_graph_info
        saved = [c for c in info.expected_inputs if c.connection_type == ExpectedConnectionType.Fwd]
        assert {c.fwd_tensor for c in saved} == set(inner.graph.inputs)

        outer = ir.create_graph(lambda *args: inner.call(*args)[0] * 2, *inner.graph.inputs)
        gradient = addons.autodiff(outer, called_graphs_grad_info={inner.graph: info})
        assert len(outer.outputs) == 1
        variables = factories.init()
        site = ops.call_with_info(outer, popxl.constant(x), variables.w, variables.b)
        saved = gradient.grad_graph_info.inputs_dict(site)
        streams = store(*gradient.call(popxl.constant(dy), args=saved))
    for found, expected in zip(run(ir, device, streams), reference_gradients(x, 2 * dy)):
        assert_close(found, expected)


def test_recomputation_repeats_the_dropout_mask(device):
    with program() as ir:
        x, seed = popxl.variable(np.ones(64, np.float32)), addons.seed_variable(1)[1]
        graph = ir.create_graph(lambda x, seed: ops.dropout(x, seed, 0.5) * x, x, seed)
        gradient = addons.recompute_graph(addons.autodiff(graph, None, graph.inputs[:1]))
        site = ops.call_with_info(graph, x, seed)
        (dx,) = gradient.call(x, args=gradient.grad_graph_info.inputs_dict(site))
        streams = store(site.outputs[0], dx)
    y, dx = run(ir, device, streams)
    assert set(y) == {0, 2}
    assert_close(dx, 2 * y)


def test_the_method_refuses_a_second_use_unless_forced():
    with program():
        _, graph = Dense(W, B).create_graph(spec(2, 4))
        provided = graph.graph.outputs
        graph.autodiff()
        with pytest.raises(RuntimeError, match="force=True"):
            graph.autodiff()
        assert len(graph.autodiff(provided, force=True).graph.outputs) == 3


def test_accumulators_follow_the_weights_dtype_and_restart_with_the_counter(device):
    with program() as ir:
        half = spec(dtype=popxl.float16)
        with popxl.name_scope("layer"):
            graph = addons.GraphWithNamedArgs(ir.create_graph(lambda x, w: x + w, half, half))
        factories, gradient = addons.autodiff_with_accumulation(graph, graph.graph.inputs[1:])
        state = factories.init()
        for dy in (100, None, 1, 2):
            if dy is None:
                ops.var_updates.accumulator_zero_(state.mean_accum_counter)
            else:
                assert gradient.bind(state).call(dy) == ()
        streams = store(state.accum.layer_w)
    assert gradient.grad_graph_info.outputs == graph.graph.inputs[1:]
    assert gradient.graph.inputs[-2:] == tuple(gradient.args.values_flat())
    (mean,) = run(ir, device, streams)
    assert (mean, mean.dtype, state.mean_accum_counter.dtype) == (1.5, np.float16, popxl.float32)


def test_the_order_of_a_recomputing_graphs_inputs():
    with program() as ir:
        bare = ir.create_graph(lambda z, x, y, a: ops.tanh(x * y + z + a), *[spec()] * 4)
        z, x, y, a = bare.inputs
        graph = addons.GraphWithNamedArgs(bare, addons.NamedTensors(z=z, a=a))
        _, gradient = addons.autodiff_with_accumulation(graph, [z, a], grads_required=[x])
        outputs = bare.outputs
        new = addons.recompute_graph(gradient)
    assert bare.outputs == outputs and len(outputs) >= 1
    assert new.grad_graph_info.inputs == (outputs[0], y, a, x, z)
    extra = (new.args.accum.a, new.args.accum.z, new.args.mean_accum_counter)
    assert new.graph.inputs[5:] == extra and new.graph._by_ref_inputs == set(extra)
    assert len(new.graph.outputs) == 1


def test_gradient_information_moves_to_copies(device):
    x, dy = random(2, 4), random(2, 3)
    with program() as ir:
        factories, graph = Dense(W, B).create_graph(spec(2, 4))
        gradient = addons.autodiff(graph)
        forward, backward = graph.copy(), gradient.copy()
        info = remap_grad_info(gradient.grad_graph_info, forward.graph, backward.graph)
        site = forward.bind(factories.init()).call_with_info(popxl.constant(x))
        streams = store(*backward.call(popxl.constant(dy), args=info.inputs_dict(site)))
    assert gradient.args.keys() == [] and info.outputs == forward.graph.inputs
    for found, expected in zip(run(ir, device, streams), reference_gradients(x, dy)):
        assert_close(found, expected)
