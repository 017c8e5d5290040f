import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import Dense, assert_close, per_replica, program, random, run, spec, store
from popxl import ops
from popxl_addons.transforms.batch_serialisation import (
    batch_serialise_non_overlapped,
    batch_serialise_overlapped,
)


def wrap(fn, *specs):
    return addons.GraphWithNamedArgs(popxl.gir().create_graph(fn, *specs))


@pytest.mark.parametrize("steps", [1, 3])
def test_steps_stream_and_share_a_by_reference_input(device, steps):
    def accumulate(x, total: popxl.TensorByRef, scale):
        with popxl.in_sequence():
            total += x
            return total * scale

    data = random(steps, 2)
    with program() as ir:
        ir.num_host_transfers = steps
        graph = wrap(accumulate, spec(2), spec(2), spec())
        source, sink = popxl.h2d_stream((2,), popxl.float32), popxl.d2h_stream((2,), popxl.float32)
        loads, streams = {graph.graph.inputs[0]: source}, {graph.graph.outputs[0]: sink}
        result = addons.batch_serialise(graph, steps, loads, streams, {}, io_mode="compute")
        total = popxl.variable(np.zeros(2, np.float32))
        assert result.graph.call(0, total, 10) == ()
    remapped = result.remap_tensors(addons.NamedTensors(total=graph.graph.inputs[1]))
    assert remapped.total is result.graph.graph.inputs[1]
    with popxl.Session(ir, device) as session:
        sums = session.run({source: data.squeeze()})[sink]
    assert_close(sums, 10 * data.cumsum(0).squeeze())
    assert_close(session.get_tensor_data(total), data.sum(0))


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize(
    ("offset", "row", "rows"), [(0, 1, 3), (2, 3, 5), (None, 0, 1), (lambda r: r * 2, 2, 3)]
)
def test_row_offsets_choose_entries(device, steps, offset, row, rows):
    with program() as ir:
        graph = wrap(lambda x: x * 2, spec())
        (x,), (y,) = graph.graph.inputs, graph.graph.outputs
        source, target = addons.batch_serial_buffer(x), addons.batch_serial_buffer(y)
        stores = {y: addons.RemoteHandle(target, offset), x: (target, 7)}
        result = addons.batch_serialise(
            graph, steps, {x: (source, 0)}, {}, stores, rows=3, io_mode="compute"
        )
        for entry in range(source.entries):
            ops.remote_store(source, entry, popxl.constant(float(entry)))
        result.graph.call(1)
        streams = store(*(ops.remote_load(target, row * steps + i) for i in range(steps)))
    assert (source.entries, target.entries) == (3 * steps, rows * steps)
    assert result.stored_buffers[x].buffer is source
    assert run(ir, device, streams) == [2 * (steps + i) for i in range(steps)]


def test_each_step_takes_the_first_half_of_a_split_seed(device):
    with program() as ir:
        graph = wrap(lambda seed: None, spec(2, dtype=popxl.uint32))
        (seed_input,) = graph.graph.inputs
        buffer = addons.batch_serial_buffer(seed_input)
        result = addons.batch_serialise(
            graph, 3, {}, {}, {seed_input: (buffer, 0)}, seed_input, io_mode="compute"
        )
        _, seed = addons.seed_variable(5)
        result.graph.call(0, seed)
        streams = []
        for step in range(3):
            used, seed = ops.split_random_seed(seed)
            streams += store(used, ops.remote_load(buffer, step))
    seeds = [tuple(s) for s in run(ir, device, streams)]
    assert seeds[::2] == seeds[1::2] and len(set(seeds)) == 3


@pytest.mark.parametrize("recompute", [False, True])
def test_the_gradient_loop_sees_each_steps_mask(device, recompute):
    with program() as ir:
        ir.num_host_transfers = 3
        graph = wrap(lambda x, s: ops.dropout(x, s, 0.5) * x, spec(64), spec(2, dtype=popxl.uint32))
        (x, seed), (y,) = graph.graph.inputs, graph.graph.outputs
        gradient = addons.autodiff(graph, [y], [x])
        gradient = addons.recompute_graph(gradient) if recompute else gradient
        ins = addons.InputStreams(x=((64,), popxl.float32), dy=((64,), popxl.float32))
        outs = addons.OutputStreams(y=((64,), popxl.float32), dx=((64,), popxl.float32))
        forward, backward = addons.batch_serialise_fwd_and_grad(
            graph,
            gradient,
            graph.args,
            3,
            {x: ins.x, gradient.graph.inputs[0]: ins.dy},
            {y: outs.y, gradient.graph.outputs[0]: outs.dx},
            {},
            seed,
            io_mode="compute",
        )
        forward.graph.call(0, addons.seed_variable(0)[1])
        backward.graph.call(0)
    assert (set(forward.stored_buffers) == {x, seed}) == recompute
    ys, dxs = run(ir, device, outs, dict.fromkeys(ins, np.ones((3, 64), np.float32)))
    assert len({row.tobytes() for row in ys}) == 3
    assert_close(dxs, 2 * ys)


def test_bad_requests_are_refused():
    with program() as ir:
        _, graph = Dense(random(1, 2, 2), random(1, 2)).create_graph(spec(1, 2))
        stream = popxl.h2d_stream((2,), popxl.float32)

        def serialise(loads=(), steps=2, io_mode="compute", **options):
            return addons.batch_serialise(
                graph, steps, dict(loads), {}, {}, io_mode=io_mode, **options
            )

        for options, message in [
            ({"io_mode": "io"}, "numIOTiles"),
            ({"io_mode": "fast"}, "one of"),
            ({"rows": 0}, "positive"),
            ({"loads": {graph.args.b: stream}}, "'b'"),
            ({"loads": {graph.graph.outputs[0]: stream}}, "not an input"),
            ({"loads": {graph.graph.inputs[0]: 3}}, "RemoteHandle"),
        ]:
            with pytest.raises(ValueError, match=message):
                serialise(**options)

        ir._pb_ir.getSessionOptions().numIOTiles = 32
        with pytest.warns(UserWarning, match="overlap"):
            serialise(steps=1, io_mode="io_overlapped")
        with pytest.raises(ValueError, match="entry for the gradient"):
            addons.batch_serialise_fwd_and_grad(
                graph, addons.autodiff(graph), graph.args, 2, {}, {}, {}
            )


@pytest.mark.parametrize(
    "serialise",
    [
        batch_serialise_non_overlapped,
        lambda *args: batch_serialise_non_overlapped(*args, use_io_tiles=True),
        batch_serialise_overlapped,
    ],
)
def test_every_io_mode_streams_inputs_and_drops_unlisted_outputs(device, serialise):
    data = random(3, 2)
    with program() as ir:
        ir.num_host_transfers, ir._pb_ir.getSessionOptions().numIOTiles = 3, 32
        graph, other = (wrap(lambda x: (x + 1, x * 2), spec(2)) for _ in range(2))
        (x,), (_, y) = graph.graph.inputs, graph.graph.outputs
        source = popxl.h2d_stream((2,), popxl.float32)
        sinks = addons.OutputStreams(x=((2,), popxl.float32), y=((2,), popxl.float32))
        loads = {x: source, other.graph.inputs[0]: "for another graph"}
        result = serialise(graph, 3, loads, {x: sinks.x, y: sinks.y}, {})
        result.graph.call(0)
    loop = result.graph.graph
    assert ([t.spec for t in loop.inputs], loop.outputs) == ([spec(dtype=popxl.int32)], ())
    assert_close(np.stack(run(ir, device, sinks, {source: data})), [data, 2 * data])


def test_a_sharded_buffer_needs_a_divisible_tensor():
    with program(4) as ir:
        pairs, t = ir.replica_grouping(group_size=2), popxl.constant(random(2, 3))
        buffer = addons.batch_serial_buffer(t, 3, 2, pairs)
        assert (buffer.entries, buffer.tensor_shape, buffer.meta_shape) == (6, (3,), (2, 3))
        with pytest.raises(ValueError, match="must divide"):
            addons.batch_serial_buffer(t, shard_group=ir.replica_grouping())


def test_a_grouping_shards_what_is_saved_and_the_loops_gradient_information_gives_weights(device):
    w, b, xs = random(1, 4, 3), random(1, 3), random(2, 2, 4)
    with program(2) as ir:
        ir.num_host_transfers = 2
        factories, graph = Dense(w, b).create_graph(spec(2, 4))
        x, y = graph.graph.inputs[0], graph.graph.outputs[0]
        accumulators, gradient = addons.autodiff_with_accumulation(
            graph, graph.args.tensors, None, [x]
        )
        source, ones = popxl.h2d_stream((2, 4), popxl.float32), addons.batch_serial_buffer(y, 2)
        loads = {x: source, gradient.graph.inputs[0]: (ones, None)}
        forward, backward = addons.batch_serialise_fwd_and_grad(
            graph, gradient, graph.args, 2, loads, {}, {x: ir.replica_grouping()}, io_mode="compute"
        )
        for step in range(2):
            ops.remote_store(ones, step, per_replica(np.ones((2, 2, 3), np.float32)))
        site, state = (
            forward.graph.bind(factories.init()).call_with_info(0),
            accumulators.init_zero(),
        )
        backward.graph.bind(state).call(0, args=backward.graph.grad_graph_info.inputs_dict(site))
        streams = store(state.accum.w)
    assert forward.stored_buffers[x].buffer.meta_shape == (2, 4)
    assert (
        backward.graph.args.keys() == gradient.args.keys() == ["mean_accum_counter", "accum", "w"]
    )
    leaf = torch.tensor(w[0], requires_grad=True)
    (torch.tanh(torch.tensor(xs) @ leaf + torch.tensor(b)).sum() / 2).backward()
    assert_close(run(ir, device, streams, {source: addons.repeat(xs, 2, 1)})[0][0, 1], leaf.grad)
