"""Small programs, each with a mistake that the addons invite, unless it is told to be `right`.

Each returns what it computed and what it meant to compute.
"""

import numpy as np
import popxl
import popxl_addons as addons
import torch
from addons_programs import Dense, per_replica, program, random, run, spec, store, with_gradient
from popxl import ops
from popxl_addons import NamedTensors, rts
from popxl_addons.layers import Embedding
from popxl_addons.layers.linear_gq import LinearGQ
from popxl_addons.ops.cross_entropy_sharded_loss import cross_entropy_sharded_loss
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add
from popxl_addons.ops.replicated_all_reduce_TP import (
    replicated_all_reduce,
    replicated_all_reduce_identical_grad_inputs,
    replicated_all_reduce_identical_inputs,
)
from popxl_addons.ops.replicated_strided_collectives import (
    replicated_all_reduce_strided,
    replicated_all_reduce_strided_graph,
)
from popxl_addons.ops.rotary_pos_embed import rotary_pos_embed
from popxl_addons.patterns import apply_pre_alias_patterns

STRICT = "ipu_model"
X, W, B = random(2, 4), random(2, 4, 4), random(2, 4)
DENSE = np.tanh(X @ W[0] + B[0])


def result(ir, t):
    return run(ir, STRICT, store(t))[0]


def pairing_by_position(right):
    with program() as ir:
        factories, graph = Dense(W, B).create_graph(spec(2, 4))
        variables, x = factories.init(), popxl.constant(X)
        (y,) = graph.bind(variables).call(x) if right else graph.call(x, *variables.tensors)
        return result(ir, y), DENSE


def packing_in_another_order(right):
    with program() as ir:
        factories, graph = Dense(W, W[::-1]).create_graph(spec(4, 4))
        names, tensors = factories.init("layer").unpack()
        variables = NamedTensors.pack(names if right else factories.keys_flat(), tensors)
        (y,) = graph.bind(variables).call(popxl.constant(np.eye(4) * 2))
        return result(ir, y), np.tanh(2 * W[0] + W[1])


def second_dotted_insert(right):
    tree = NamedTensors()
    tree.insert("block.w", 1)
    tree.insert("block.b", 2, overwrite=right)
    return np.array(tree.values_flat()), [1, 2]


def key_hidden_by_a_method(right):
    with program() as ir:
        cache = NamedTensors(values=popxl.variable(W[0]))
        assert len(cache.values()) == 1
        return result(ir, popxl.constant(X) @ (cache["values"] if right else cache.values)), X @ W[
            0
        ]


def child_called_twice(right):
    class Twice(addons.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Dense(W, B), Dense(W, B)

        def build(self, x):
            return self.first(x) + (self.second if right else self.first)(x)

    with program() as ir:
        factories, graph = Twice().create_graph(spec(2, 4))
        return result(ir, *graph.bind(factories.init()).call(popxl.constant(X))), 2 * DENSE


def group_axis_with_one_shard(right):
    with program() as ir:
        w = popxl.variable(np.zeros_like(X))
        (stream,) = store(w)
    with popxl.Session(ir, STRICT) as session:
        shards = addons.shard(X, 1, 0)
        session.write_variables_data({w: shards[0] if right else shards})
        return session.run()[stream], X


def slices_loaded_from_default_buffers(right):
    with program(2) as ir:
        factories, graph = Dense(W, B).create_graph(spec(2, 4))
        buffers = addons.named_variable_buffers(factories, shard_over_dict=not right)
        factories.init_remote(buffers)
        load, names = addons.load_remote_graph(buffers)
        weights = NamedTensors.pack(names, load.call(0))
        return result(ir, *graph.bind(weights).call(popxl.constant(X))), [DENSE] * 2


def accumulating_product(grouped):
    """The accumulators after one call of the gradient of `x * w`, with x and w by replica."""

    class Product(addons.Module):
        def build(self, x):
            each = popxl.gir().replica_grouping(group_size=1)
            return x * self.add_variable_input("w", B, replica_grouping=each)

    factories, graph = Product().create_graph(spec(4))
    accumulators, gradient = addons.autodiff_with_accumulation(
        graph,
        graph.args.tensors,
        replica_groupings=factories.replica_groupings if grouped else None,
    )
    state = accumulators.init()
    site = graph.bind(factories.init()).call_with_info(per_replica(X))
    saved = gradient.grad_graph_info.inputs_dict(site)
    gradient.bind(state).call(popxl.constant(np.ones(4)), args=saved)
    return state


def accumulators_without_groupings(right):
    with program(2) as ir:
        state = accumulating_product(grouped=right)
    with popxl.Session(ir, STRICT) as session:
        session.run()
    return session.get_tensor_data(state.accum.w), X


def counter_in_the_norm(right):
    with program(2) as ir:
        state = accumulating_product(grouped=True)
        squares = [grad_reduce_square_add(t, 1) for t in (state.accum if right else state).tensors]
        return result(ir, sum(squares)), (X * X).sum(1)


def counter_in_a_reduction(right):
    with program(2) as ir:
        state = accumulating_product(grouped=True)
        tree = state.accum if right else state
        graph, _ = rts.reduce_replica_sharded_graph(tree)
        return result(ir, rts.gather_replica_sharded_tensor(graph.bind(tree).call()[0])), [
            X.sum(0)
        ] * 2


def through_a_sharded_buffer(group_of_load):
    with program(4) as ir:
        graph = addons.GraphWithNamedArgs(ir.create_graph(lambda x: x + 1, spec(4)))
        (x,), (y,) = graph.graph.inputs, graph.graph.outputs
        pairs, sink = ir.replica_grouping(group_size=2), popxl.d2h_stream((4,), popxl.float32)
        buffer = addons.batch_serial_buffer(y, shard_group=pairs)
        loads = {x: (buffer, 0, group_of_load(pairs))}
        first = addons.batch_serialise(graph, 1, {}, {}, {y: (buffer, 0, pairs)}, io_mode="compute")
        second = addons.batch_serialise(graph, 1, loads, {y: sink}, {}, io_mode="compute")
        first.graph.call(0, per_replica(X.repeat(2, 0)))
        second.graph.call(0)
    return run(ir, STRICT, [sink])[0], X.repeat(2, 0) + 2


def handle_without_its_shard_group(right):
    return through_a_sharded_buffer(lambda group: group if right else None)


def handle_with_another_shard_group(right):
    return through_a_sharded_buffer(lambda group: group if right else group.transpose())


def patterns_left_out(right):
    with program(2) as ir:
        y = replicated_all_reduce_identical_inputs(popxl.variable(X))
        apply_pre_alias_patterns(ir, "default" if right else "no_patterns")
        return result(ir, y), [X] * 2


def patterns_left_out_of_a_gradient(right):
    with program(2) as ir:
        graph = ir.create_graph(replicated_all_reduce_identical_grad_inputs, spec(4))
        gradient = (addons.autodiff if right else popxl.transforms.autodiff)(graph)
        (total,) = ops.call(graph, per_replica(X))
        return result(ir, *ops.call(gradient.graph, total)), [X.sum(0)] * 2


def patterns_before_differentiating(right):
    with program(2) as ir:
        graph = ir.create_graph(replicated_all_reduce_identical_inputs, spec(4))
        if not right:
            apply_pre_alias_patterns(ir)
        (grad,) = addons.autodiff(graph).call(per_replica(X))
        apply_pre_alias_patterns(ir)
        return result(ir, grad), [X.sum(0)] * 2


def loss_gradient(labels, offsets=(0, 20), ignored=None):
    """The gradient of logits for 40 classes, on two shards."""
    logits = torch.tensor(random(len(labels), 40), requires_grad=True)
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    _, grad = with_gradient(
        STRICT,
        cross_entropy_sharded_loss,
        addons.shard(logits.detach().numpy(), 2, 1),
        np.ones(2, np.float32),
        np.int32([np.subtract(labels, offset) for offset in offsets]),
        *([] if ignored is None else [np.int32(ignored)]),
    )
    return addons.unshard(grad, 1), logits.grad


def label_outside_every_shard(right):
    return loss_gradient([3, -100, 39], ignored=(-100, -120) if right else None)


def ignore_index_not_shifted(right):
    return loss_gradient([3, -100, 39], ignored=(-100, -120 if right else -100))


def labels_shifted_like_tokens(right):
    return loss_gradient([3, 39], (0, 20) if right else Embedding.get_offsets(40, 2))


def angles_computed_in_float16(right):
    rates = 10000 ** (-np.arange(4) / 4)
    working = np.float32 if right else np.float16
    angles = np.arange(1024, dtype=working)[:, None] * rates.astype(working)
    with program() as ir:
        x = popxl.constant(np.broadcast_to(np.tile([0.01, 0], 4), (1, 1024, 1, 8)))
        y = rotary_pos_embed(
            x, *(popxl.constant(f(angles), popxl.float16) for f in (np.sin, np.cos))
        )
        return result(ir, y)[0, :, 0, 1::2], 0.01 * np.sin(np.outer(range(1024), rates))


def task_session():
    with program() as ir:
        w = popxl.variable(X)
        w += w
    return addons.TaskSession([], [], NamedTensors(w=w), ir=ir, device_desc=STRICT)


def mistyped_checkpoint(right):
    with task_session() as session:
        session.run()
        session.save_checkpoint("saved")
    session = task_session()
    session.load_checkpoint("saved" if right else "svaed")
    return session.get_named_tensors_data().w, 2 * X


def saving_twice_to_one_folder(right):
    session = task_session()
    session.save_checkpoint("first")
    session.save_checkpoint("second" if right else "first")
    return np.load("second/model/w.npz")["w"], X


def unordered_loops(right):
    ir = popxl.Ir()
    with ir.main_graph:
        graph = addons.GraphWithNamedArgs(ir.create_graph(lambda x: x + 1, spec()))
        (x,), (y,) = graph.graph.inputs, graph.graph.outputs
        handle, sink = (addons.batch_serial_buffer(y), 0), popxl.d2h_stream((), popxl.float32)
        first = addons.batch_serialise(graph, 2, {}, {}, {y: handle}, io_mode="compute")
        second = addons.batch_serialise(graph, 2, {x: handle}, {y: sink}, {}, io_mode="compute")
        with popxl.in_sequence(right):
            first.graph.call(0, 5)
            second.graph.call(0)
    return run(ir, STRICT, [sink])[0], 7


def strided_all_reduce_graph(right, device=STRICT):
    with program(2) as ir:
        tensors = NamedTensors(x=per_replica(X))
        if right:
            reduced = tensors.map(replicated_all_reduce_strided)
        else:
            graph, names = replicated_all_reduce_strided_graph(tensors)
            reduced = NamedTensors.pack(names, graph.bind(tensors).call())
        return run(ir, device, store(reduced.x))[0], [X.sum(0)] * 2


def plain_all_reduce_closes_a_region(right):
    close = replicated_all_reduce_identical_grad_inputs if right else replicated_all_reduce

    def layer(x, weight):
        return close(replicated_all_reduce_identical_inputs(x) @ weight)

    with program(2) as ir:
        x, weight = popxl.constant(X), per_replica(W)
        forward = ir.create_graph(layer, x, weight)
        backward = addons.autodiff(forward)
        saved = backward.grad_graph_info.inputs_dict(ops.call_with_info(forward, x, weight))
        dx, _ = backward.call(popxl.constant(B), args=saved)
        apply_pre_alias_patterns(ir)
        return result(ir, dx)[0], B @ W.sum(0).T


def four_bit_weights_in_float32(right):
    with program() as ir:
        x = popxl.constant(X, popxl.float16 if right else popxl.float32)
        factories, graph = LinearGQ(4, group_size=4).create_graph(x)
        return result(ir, *graph.bind(factories.init()).call(x)), np.zeros((2, 4))


def load_handle_for_an_input_added_after_autodiff(right):
    with program() as ir:
        x = popxl.constant(X)
        forward = addons.GraphWithNamedArgs(ir.create_graph(ops.negate, x))
        backward = addons.autodiff(forward)
        with backward.graph:
            so_far = popxl.graph_input(x.shape, x.dtype, "so_far")
            popxl.graph_output(total := so_far + backward.graph.outputs[0])
        buffer = popxl.remote_buffer(x.shape, x.dtype)
        ops.remote_store(buffer, 0, x)
        loads = dict.fromkeys([*forward.graph.inputs, *backward.graph.inputs], (buffer, 0))
        tables = (loads, {}, {total: (buffer, 0)})
        if right:
            loop = addons.batch_serialise(backward, 1, *tables, io_mode="compute")
        else:
            _, loop = addons.batch_serialise_fwd_and_grad(
                forward, backward, NamedTensors(), 1, *tables, io_mode="compute"
            )
        loop.graph.call(0)
        return result(ir, ops.remote_load(buffer, 0)), X - X
