"""A phased training step like Graphcore's, with one layer's weights on the device at a time."""

import popxl
import popxl_addons as addons
from addons_gptj_layers import (
    DP,
    LOSS_SCALE,
    MICRO_BATCH,
    SEQUENCE,
    TP,
    Block,
    Embeddings,
    HeadLossAndGradient,
    dp_group,
    tp_group,
)
from popxl import ops
from popxl_addons import NamedTensors, RemoteHandle, rts
from popxl_addons.named_replica_grouping import get_ild_replica_grouping
from popxl_addons.ops.grad_reduce_square_add import grad_reduce_square_add
from popxl_addons.optimizers.adam import AdamOptimizerStep
from popxl_addons.patterns import apply_pre_alias_patterns
from popxl_addons.remote import NamedRemoteBuffers
from popxl_addons.transforms.repeat_graph import repeat_graph

ACCUMULATION, DEVICE_ITERATIONS, MAX_NORM = 2, 2, 1.0
ADAM = {"eps": 1e-6, "weight_decay": 0.1}
SCALAR = popxl.TensorSpec((), popxl.float32)


class Layer:
    """The sharded remote weights, gradients and moments of `count` layers of one kind."""

    def __init__(self, weights, accumulators, templates, count):
        self.weights, self.accumulators, self.count = weights, accumulators, count
        groups = weights.replica_groupings.map(get_ild_replica_grouping)
        shards = {key: group.group_size for key, group in groups.to_dict().items()}
        self.buffers = addons.named_variable_buffers(weights, count, shards)
        self.load, self.names = addons.load_remote_graph(self.buffers, use_io_tiles=True)
        loaded = NamedTensors.pack(self.names, self.load.graph.outputs)
        self.gather, _ = rts.all_gather_replica_sharded_graph(loaded, True, groups)
        self.reduce, _ = rts.reduce_replica_sharded_graph(
            templates.accum, "mean", False, groups, dp_group()
        )

        self.moments, self.steps = addons.NamedVariableFactories(), {}
        gradients, adam = NamedRemoteBuffers(), AdamOptimizerStep(cache=True)
        for key, t in templates.accum.to_dict().items():
            shard = rts.replica_sharded_spec(t, groups[key])
            gradients.insert(key, addons.create_remote_buffer(shard, count), overwrite=True)
            moments, self.steps[key] = adam.create_graph(
                shard,
                shard,
                weights[key].replica_grouping,
                lr=SCALAR,
                first_order_dtype=popxl.float32,
                loss_scaling=LOSS_SCALE,
                global_norm=SCALAR,
                global_norm_max=MAX_NORM,
                **ADAM,
            )
            self.moments.insert(key, moments, overwrite=True)
        self.moment_buffers = addons.named_variable_buffers(self.moments, count, False)
        kept = NamedRemoteBuffers(weights=self.buffers, moments=self.moment_buffers)
        self.store_gradients = addons.store_remote_graph(gradients)
        self.load_all = addons.load_remote_graph(NamedRemoteBuffers(kept=kept, grads=gradients))
        self.store_kept = addons.store_remote_graph(kept)

    def variables(self, name):
        """The handles of the weights and of the moments, under each layer's number."""
        return [
            NamedTensors.from_dict(
                {n: factories.init_remote(buffers, n, f"{name}.{n}") for n in range(self.count)}
            )
            for factories, buffers in [
                (self.weights, self.buffers),
                (self.moments, self.moment_buffers),
            ]
        ]

    def whole_weights(self, n):
        shards = NamedTensors.pack(self.names, self.load.call(n))
        return NamedTensors.pack(self.names, self.gather.bind(shards).call())

    def backward(self, loop, n, squares):
        """Accumulate, average and store the gradients, and add up their squares."""
        args = self.accumulators.init_zero()
        args.update(self.whole_weights(n))
        loop.bind(args).call(n)
        reduced = NamedTensors.pack(self.names, self.reduce.bind(args.accum).call())
        for gradient in reduced.tensors:
            ops.add_(squares, grad_reduce_square_add(gradient, LOSS_SCALE))
        self.store_gradients.bind(reduced).call(n)

    def update(self, n, lr, norm):
        graph, names = self.load_all
        loaded = NamedTensors.pack(names, graph.call(n))
        for key, step in self.steps.items():
            weight, moments = loaded.kept.weights[key], loaded.kept.moments[key]
            step.bind(moments).call(weight, loaded.grads[key], lr, norm)
        self.store_kept.bind(loaded.kept).call(n)


def accumulating(factories, graph, **options):
    return addons.autodiff_with_accumulation(
        graph, graph.args.tensors, replica_groupings=factories.replica_groupings, **options
    )


def for_each_block(body, layers, *args):
    """Loop over a range of layers; `body(n, *args)` may write to its arguments."""

    def iteration(n, *args: popxl.TensorByRef):
        with popxl.in_sequence():
            body(n, *args)
        return n + layers.step

    first = popxl.constant(layers.start, popxl.int32)
    ops.repeat(popxl.gir().create_graph(iteration, first, *args), len(layers), first, *args)


def build_step(config, ins, outs):
    """Record one optimiser step in the main graph, and return the variables."""
    depth, steps = config.n_layer, ACCUMULATION

    weights, graph = Embeddings(config).create_graph(ins.words.spec)
    accumulators, gradient = accumulating(weights, graph)
    x = graph.graph.outputs[0]
    xs, dxs = (addons.batch_serial_buffer(x, steps, depth + 1, tp_group()) for _ in range(2))
    embeddings = Layer(weights, accumulators, gradient.args, 1)
    embed, embed_back = addons.batch_serialise_fwd_and_grad(
        graph,
        gradient,
        graph.args,
        steps,
        {graph.graph.inputs[0]: ins.words, gradient.graph.inputs[0]: (dxs, 0, tp_group())},
        {},
        {x: (xs, 0, tp_group())},
    )

    seed_handle, seed = addons.seed_variable(42, tp_group())
    module = Block(config)
    weights, graph = module.create_graph(x, seed)
    accumulators, gradient = accumulating(
        weights,
        graph,
        grads_required=graph.graph.inputs[:1],
        called_graphs_grad_info=module.called_grad_info,
    )
    popxl.transforms.decompose_sum(gradient.graph)
    gradient = addons.recompute_graph(gradient)
    blocks = Layer(weights, accumulators, gradient.args, depth)
    forward, backward = addons.batch_serialise_fwd_and_grad(
        graph,
        gradient,
        graph.args,
        steps,
        {
            graph.graph.inputs[0]: RemoteHandle(xs, 0, tp_group()),
            gradient.graph.inputs[0]: RemoteHandle(dxs, 1, tp_group()),
        },
        {},
        {
            graph.graph.outputs[0]: RemoteHandle(xs, 1, tp_group()),
            gradient.graph.outputs[0]: RemoteHandle(dxs, 0, tp_group()),
        },
        seed_input=graph.graph.inputs[1],
        rows=depth,
    )

    factories, graph = HeadLossAndGradient().create_graph(x, ins.labels.spec, config)
    head = Layer(factories.fwd, factories.bwd, graph.args.bwd, 1)
    graph.args = NamedTensors.from_dict({**graph.args.fwd.to_dict(), **graph.args.bwd.to_dict()})
    (hidden, labels), (loss, dx) = graph.graph.inputs[:2], graph.graph.outputs
    head_loop = addons.batch_serialise(
        graph,
        steps,
        {hidden: (xs, depth, tp_group()), labels: ins.labels},
        {loss: outs.loss},
        {dx: (dxs, depth, tp_group())},
    )

    def run_forward(n, seed):
        ops.remote_code_load(forward.graph.graph, "executable")
        forward.graph.bind(blocks.whole_weights(n)).call(n, seed)
        seed += 1

    with popxl.in_sequence():
        embed.graph.bind(embeddings.whole_weights(0)).call(0)
        for_each_block(run_forward, range(depth), seed)
        squares = ops.init((), popxl.float32)
        head.backward(head_loop.graph, 0, squares)
        for_each_block(
            lambda n, squares: blocks.backward(backward.graph, n, squares),
            range(depth - 1, -1, -1),
            squares,
        )
        embeddings.backward(embed_back.graph, 0, squares)
        norm = ops.sqrt(ops.collectives.replicated_all_reduce(squares))
        ops.host_store(outs.norm, norm)
        lr = ops.host_load(ins.lr)
        embeddings.update(0, lr, norm)
        for_each_block(blocks.update, range(depth), lr, norm)
        head.update(0, lr, norm)

    state = NamedTensors(seed=seed_handle)
    for name, layer in {"embeddings": embeddings, "blocks": blocks, "head": head}.items():
        for kind, variables in zip(("weights", "moments"), layer.variables(name)):
            state.insert(f"{kind}.{name}", variables, overwrite=True)
    return state


def training_session(config, device):
    ir = popxl.Ir(replication=TP * DP)
    ir.num_host_transfers = DEVICE_ITERATIONS * ACCUMULATION
    options = ir._pb_ir.getSessionOptions()
    options.numIOTiles, options.enableStochasticRounding = 128, True
    options.partialsTypeMatMuls = "half"
    options.engineOptions["target.syncReplicasIndependently"] = "true"
    with ir.main_graph:
        tokens, scalar = ((MICRO_BATCH * SEQUENCE,), popxl.int32), ((), popxl.float32)
        ins = addons.InputStreams(words=tokens, labels=tokens, lr=scalar)
        outs = addons.OutputStreams(loss=scalar, norm=scalar)
        state = build_step(config, ins, outs)
    repeat_graph(ir.main_graph, DEVICE_ITERATIONS)
    addons.set_available_memory_proportion_by_ipu(ir, [0.2])
    apply_pre_alias_patterns(ir)
    return addons.TaskSession(ins, outs, state, ir=ir, device_desc=device)
