"""Whole training steps, one layer on the device at a time, against PyTorch."""

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import assert_close, program, random
from popxl import ops
from popxl_addons import NamedTensors, rts
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from popxl_addons.optimizers.adam import AdamOptimizerStep
from popxl_addons.patterns import apply_pre_alias_patterns
from popxl_addons.remote import load_remote, store_remote

LAYERS, TP, DP, TOKENS, WIDTH, INNER = 3, 2, 2, 2, 4, 6
SHAPE = (TOKENS, WIDTH)
ADAM = {"eps": 0.1, "weight_decay": 0.1}
WEIGHTS = {
    "up": random(LAYERS, WIDTH, INNER) / 2,
    "down": random(LAYERS, INNER, WIDTH) / 2,
    "bias": random(LAYERS, WIDTH),
}
SPLIT_AXES = {"up": 1, "down": 0}


class Block(addons.Module):
    """A residual feed-forward layer, split over the tensor-parallel group."""

    def build(self, x):
        group = popxl.gir().replica_grouping(group_size=TP)
        up, down = (
            self.add_variable_input(
                name,
                [piece for w in WEIGHTS[name] for piece in np.split(w, TP, axis)],
                replica_grouping=group.transpose(),
            )
            for name, axis in SPLIT_AXES.items()
        )
        h = ops.tanh(replicated_all_reduce_identical_inputs(x, group=group) @ up) @ down
        h = replicated_all_reduce_identical_grad_inputs(h, group=group)
        return x + h + self.add_variable_input("bias", WEIGHTS["bias"])


def summing_gradient(graph):
    """A gradient graph that returns the input's gradient and adds up those of the weights."""
    keys, weights = graph.args.unpack()
    gradient = addons.autodiff(graph, graph.graph.outputs, [graph.graph.inputs[0], *weights])
    with gradient.graph:
        sums = [popxl.graph_input(w.shape, w.dtype, "sum", by_ref=True) for w in weights]
        for total, grad in zip(sums, gradient.graph.outputs[1:]):
            ops.var_updates.accumulate_(total, grad)
    gradient.args = NamedTensors(sums=NamedTensors.pack(keys, sums))
    return gradient


def serialised(fn, steps, sources, outputs):
    """A loop over a function of activations; each output goes to a stream or a handle."""
    graph = popxl.gir().create_graph(fn, *[popxl.TensorSpec(SHAPE, popxl.float32)] * len(sources))
    targets = list(zip(graph.outputs, outputs))
    buffers = {t: target for t, target in targets if isinstance(target, tuple)}
    streams = {t: target for t, target in targets if t not in buffers}
    loads = dict(zip(graph.inputs, sources))
    wrapper = addons.GraphWithNamedArgs(graph)
    return addons.batch_serialise(wrapper, steps, loads, streams, buffers).graph


def for_each_layer(body, first, stride, *args):
    def iteration(layer, *args):
        with popxl.in_sequence():
            body(layer, *args)
        return layer + stride

    start = popxl.constant(first, popxl.int32)
    ops.repeat(popxl.gir().create_graph(iteration, start, *args), LAYERS, start, *args)


def build_step(ir, steps, recompute, shard):
    """Returns the streams, and each layer's variables."""
    tp_group = ir.replica_grouping(group_size=TP)
    dp_group = tp_group.transpose()
    activation = (SHAPE, popxl.float32)
    ins = addons.InputStreams(x=activation, target=activation, lr=((), popxl.float32))
    outs = addons.OutputStreams(error=activation)

    factories, graph = Block().create_graph(ins.x.spec)
    x, y = graph.graph.inputs[0], graph.graph.outputs[0]
    gradient = summing_gradient(graph)
    gradient = addons.recompute_graph(gradient) if recompute else gradient
    dy, dx = gradient.graph.inputs[0], gradient.graph.outputs[0]
    saved_group = tp_group if shard else None
    xs, dxs = (addons.batch_serial_buffer(x, shard_group=saved_group) for _ in range(2))
    forward, backward = addons.batch_serialise_fwd_and_grad(
        graph,
        gradient,
        graph.args,
        steps,
        {x: (xs, 0, saved_group), dy: (dxs, 1, saved_group)},
        {},
        {y: (xs, 1, saved_group), dx: (dxs, 0, saved_group)},
        rows=LAYERS,
    )
    assert (list(forward.stored_buffers) == [y]) == recompute

    buffers = addons.named_variable_buffers(factories, LAYERS, DP if shard else False)
    variables = [factories.init_remote(buffers, k, f"layer{k}") for k in range(LAYERS)]
    load, keys = addons.load_remote_graph(buffers)
    updates = {}
    for key, t in zip(keys, load.graph.outputs):
        state, step = AdamOptimizerStep().create_graph(
            t,
            t,
            factories[key].replica_grouping,
            lr=ins.lr.spec,
            first_order_dtype=popxl.float32,
            **ADAM,
        )
        state_buffers = addons.named_variable_buffers(state, LAYERS, shard_over_dict=False)
        for k in range(LAYERS):
            state.init_remote(state_buffers, k, f"adam{k}.{key}")
        updates[key] = step, state_buffers

    # The bias is equal on all replicas, so its two slices lie on neighbours.
    groups = {"up": dp_group, "down": dp_group, "bias": ir.replica_grouping(group_size=DP)}

    def load_weights(layer):
        stored = NamedTensors.pack(keys, load.call(layer))
        whole = [rts.gather_replica_sharded_tensor(stored[k], False, groups[k]) for k in keys]
        return stored, NamedTensors.pack(keys, whole)

    def run_forward(layer):
        forward.graph.bind(load_weights(layer)[1]).call(layer)

    def run_backward(layer, lr):
        stored, args = load_weights(layer)
        args.insert("sums", factories.init_zero())
        backward.graph.bind(args).call(layer)
        for key, (step, state_buffers) in updates.items():
            shard_group = groups[key] if shard else ir.replica_grouping(group_size=1)
            grad = rts.reduce_replica_sharded_tensor(args.sums[key], "add", dp_group, shard_group)
            state = load_remote(state_buffers, layer)
            step.bind(state).call(stored[key], grad, lr)
            store_remote(state_buffers, state, layer)
        addons.store_remote_graph(buffers).bind(stored).call(layer)

    serialised(lambda x: x * 1, steps, [ins.x], [(xs, 0, saved_group)]).call(0)
    for_each_layer(run_forward, 0, 1)
    serialised(
        lambda y, target: (y - target, 2 * (y - target)),
        steps,
        [(xs, LAYERS, saved_group), ins.target],
        [outs.error, (dxs, LAYERS, saved_group)],
    ).call(0)
    for_each_layer(run_backward, LAYERS - 1, -1, ops.host_load(ins.lr))
    apply_pre_alias_patterns(ir)
    return ins, outs, variables


def train_in_pytorch(batches):
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in WEIGHTS.items()}
    optimiser = torch.optim.AdamW(weights.values(), **ADAM)
    errors = []
    for x, target, lr in batches:
        h = torch.from_numpy(x)
        for up, down, bias in zip(*weights.values()):
            h = h + torch.tanh(h @ up) @ down + bias
        errors.append(h - torch.from_numpy(target))
        optimiser.zero_grad()
        errors[-1].square().sum().backward()
        optimiser.param_groups[0]["lr"] = lr
        optimiser.step()
    return errors, weights


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(("steps", "shard"), [(1, False), (3, False), (2, True)])
def test_phased_training_matches_pytorch(device, steps, shard, recompute):
    batches = [
        (random(steps * DP, *SHAPE, seed=k), random(steps * DP, *SHAPE, seed=10 + k), lr)
        for k, lr in enumerate([0.05, 0.02, 0.03])
    ]
    errors, weights = train_in_pytorch(batches)

    with program(TP * DP) as ir:
        ir.num_host_transfers = steps
        ir._pb_ir.getSessionOptions().numIOTiles = 32
        ins, outs, variables = build_step(ir, steps, recompute, shard)
    with popxl.Session(ir, device) as session:
        for (x, target, lr), error in zip(batches, errors):
            data = x, target, np.full(steps * DP, lr, np.float32)
            fed = [addons.tensor_parallel_input(array, TP, TP * DP) for array in data]
            found = session.run(dict(zip(ins, fed)))[outs.error]
            assert_close(found.reshape(-1, TP, *SHAPE), torch.stack([error] * TP, 1))

    for name, expected in weights.items():
        found = [session.get_tensor_data(layer[name]) for layer in variables]
        if name in SPLIT_AXES:
            found = [addons.unshard(w, SPLIT_AXES[name]) for w in found]
        assert_close(np.stack(found), expected)
