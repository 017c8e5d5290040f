"""Pipelined execution, against the plain program, PyTorch and its own schedule."""

import contextlib
import linecache
import types

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import Dense, assert_close, program, random, run, spec, store
from popxl import ops

from popxl_torch import PortabilityWarning

pytestmark = pytest.mark.filterwarnings("error::popxl_torch.PortabilityWarning")

STEPS, RATE = 7, 0.5
W, B = random(4, 4, 4) / 2, random(4, 4)


def load(*shape, dtype=popxl.float32):
    stream = popxl.h2d_stream(shape, dtype)
    return stream, ops.host_load(stream)


@contextlib.contextmanager
def pipelined(steps=STEPS):
    with program() as ir, addons.pipelined_execution(steps) as pipeline:
        ir.num_host_transfers = steps
        yield ir, pipeline


class TwoLayers(addons.Module):
    def __init__(self, first):
        super().__init__()
        self.a, self.b = (Dense(W[k : k + 1], B[k : k + 1]) for k in (first, first + 1))

    def build(self, x):
        return self.b(self.a(x))


class Half:
    """Two layers, with their weights, gradient graph and accumulators."""

    def __init__(self, first, recompute):
        factories, self.forward = TwoLayers(first).create_graph(spec(3, 4))
        required = self.forward.graph.inputs[:1] if first else []
        zeros, backward = addons.autodiff_with_accumulation(
            self.forward, self.forward.args.tensors, grads_required=required
        )
        self.backward = addons.recompute_graph(backward) if recompute else backward
        self.weights, self.sums = factories.init(f"half{first}"), zeros.init(f"sums{first}")

    def call(self, x):
        return self.forward.bind(self.weights).call_with_info(x)

    def call_backward(self, pipeline, site, dy):
        saved = pipeline.stash_and_restore_activations(site, self.backward.grad_graph_info)
        return self.backward.bind(self.sums).call(dy, args=saved)

    def update(self):
        for weight, grad in self.weights.to_mapping(self.sums.accum).items():
            mean = ops.collectives.replicated_all_reduce(grad, "mean")
            ops.scaled_add_(weight, mean, b=-RATE)
        ops.var_updates.accumulator_zero_(self.sums.mean_accum_counter)


#: Stands in for a pipeline, in a program that runs one micro-batch after another.
UNPIPELINED = types.SimpleNamespace(
    stage=lambda i: contextlib.nullcontext(),
    stash_and_restore_activations=lambda site, info: info.inputs_dict(site),
)


def train(device, xs, labels, is_pipelined, recompute):
    """The losses and final weights, for data of shape (runs, steps, replicas, ...)."""
    _, steps, replicas = xs.shape[:3]

    def micro_batch(pipeline):
        with pipeline.stage(0), popxl.ipu(0):
            first_site = first.call(ops.host_load(x_stream))
            h = first_site.outputs[0].copy_to_ipu(1)
        with pipeline.stage(1), popxl.ipu(1):
            site = second.call(h)
            loss, dy = addons.cross_entropy_with_grad(site.outputs[0], ops.host_load(label_stream))
            ops.host_store(loss_stream, loss)
            dh = second.call_backward(pipeline, site, dy)[0].copy_to_ipu(0)
        with pipeline.stage(2), popxl.ipu(0):
            first.call_backward(pipeline, first_site, dh)

    with program(replicas) as ir:
        ir.num_host_transfers = steps
        x_stream = popxl.h2d_stream((3, 4), popxl.float32)
        label_stream = popxl.h2d_stream((3,), popxl.int32)
        loss_stream = popxl.d2h_stream((), popxl.float32)
        with popxl.ipu(0):
            first = Half(0, recompute)
        with popxl.ipu(1):
            second = Half(2, recompute)
        if is_pipelined:
            with addons.pipelined_execution(steps) as pipeline:
                micro_batch(pipeline)
        else:
            for _ in range(steps):
                micro_batch(UNPIPELINED)
        for ipu, half in enumerate((first, second)):
            with popxl.ipu(ipu):
                half.update()

    with popxl.Session(ir, device) as session:
        losses = [
            session.run({x_stream: x.squeeze(), label_stream: y.squeeze()})[loss_stream]
            for x, y in zip(xs, labels)
        ]
    weights = [half.weights[k] for half in (first, second) for k in ("a.w", "a.b", "b.w", "b.b")]
    return [np.reshape(losses, xs.shape[:3]), *map(session.get_tensor_data, weights)]


def train_with_pytorch(xs, labels):
    weights = [torch.tensor(p[k], requires_grad=True) for k in range(4) for p in (W, B)]
    optimiser, losses = torch.optim.SGD(weights, RATE), []
    for h, y in zip(torch.tensor(xs), torch.tensor(labels).long()):
        for w, b in zip(weights[::2], weights[1::2]):
            h = torch.tanh(h @ w + b)
        losses.append(torch.nn.functional.cross_entropy(h.movedim(-1, 1), y, reduction="none"))
        optimiser.zero_grad()
        losses[-1].mean().backward()
        optimiser.step()
    return [torch.stack(losses).mean(-1), *weights]


@pytest.mark.parametrize("steps, replicas, recompute", [(6, 1, False), (7, 2, False), (8, 1, True)])
def test_three_stages_on_two_ipus_train_like_the_plain_program(device, steps, replicas, recompute):
    xs = random(3, steps, replicas, 3, 4)
    labels = np.random.default_rng(0).integers(4, size=xs.shape[:-1], dtype=np.int32)
    actual, plain = (train(device, xs, labels, way, recompute) for way in (True, False))
    for result, unpipelined, reference in zip(actual, plain, train_with_pytorch(xs, labels)):
        assert_close(result, unpipelined)
        assert_close(result, reference)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_copies_stashes_and_streams_keep_micro_batch_order_over_runs(device, count):
    steps, inputs, outputs = 2 * count + 1, [], []
    with pipelined(steps) as (ir, pipeline):
        for stage in range(count):
            with pipeline.stage(stage), popxl.ipu(stage % 2):
                stream, x = load(2)
                inputs.append(stream)
                if stage == 0:
                    first = relayed = total = x
                elif stage % 2 == 0:
                    outputs += store(pipeline.stash_and_restore_tensor(first))
                outputs += store(relayed)
                total = total * 2 + x
                if stage < count - 1:
                    relayed, total = (t.copy_to_ipu(1 - stage % 2) for t in (relayed, total))
                else:
                    (total_stream,) = store(total)
    with popxl.Session(ir, device) as session:
        for data in random(3, count, steps, 2):
            results = session.run(dict(zip(inputs, data)))
            for stream in outputs:
                assert_close(results[stream], data[0])
            factors = 2.0 ** np.arange(count)[::-1]
            assert_close(results[total_stream], np.tensordot(factors, data, 1) + data[0] * 2**count)


def test_a_weight_that_the_block_updates_is_seen_in_cycle_order(device):
    start, xs = random(2), random(STEPS, 2)
    with pipelined() as (ir, pipeline):
        w, streams = popxl.variable(start), {}
        for stage in (2, 0):  # the order in which stages are written does not matter
            with pipeline.stage(stage):
                (streams[stage],) = store(w * 1)
        with pipeline.stage(1):
            x_stream, x = load(2)
            (streams["stored"],) = store(w)
            ops.scaled_add_(w, x, a=0.5)
    history = [start]
    for x in xs:
        history.append(0.5 * history[-1] + x)
    with popxl.Session(ir, device) as session:
        results = session.run({x_stream: xs})
    batch = np.arange(STEPS)
    updates = {0: np.maximum(batch - 1, 0), 2: np.minimum(batch + 2, STEPS), "stored": batch + 1}
    for key, stream in streams.items():
        assert_close(results[stream], np.array(history)[updates[key]])
    assert_close(session.get_tensor_data(w), history[-1])


def test_views_and_results_of_writes_stay_one_storage(device):
    start, xs = random(2, 2), random(STEPS, 2, 2)
    with program() as ir:
        ir.num_host_transfers = STEPS
        w = popxl.variable(start)
        flipped = w.T_
        with addons.pipelined_execution(STEPS) as pipeline:
            with pipeline.stage(0):
                x_stream, x = load(2, 2)
                written = ops.add_(flipped, x)
            with pipeline.stage(1):
                ops.var_updates.accumulator_scale_(w, 0.5)
                streams = store(written * 1)
    expected, flipped = [], start.T + xs[0]
    for x in [*xs[1:], 0]:
        flipped = (flipped + x) / 2
        expected.append(flipped)
    assert_close(run(ir, device, streams, {x_stream: xs})[0], expected)


def test_a_stash_keeps_a_weight_and_gives_a_scalar_one_axis(device):
    xs = random(STEPS)
    with pipelined() as (ir, pipeline):
        w = popxl.variable(0.0)
        with pipeline.stage(0):
            x_stream, x = load()
            w += x
            with pipeline.stage(1):
                streams = store(pipeline.stash_and_restore_tensor(w, from_stage=0))
            streams += store(-x)
    stashed, negated = run(ir, device, streams, {x_stream: xs})
    assert_close(stashed, np.cumsum(xs)[:, None])
    assert_close(negated, -xs)
    assert [(v.shape, v.dtype) for v in ir.main_graph.variables[1:]] == [
        ((2,), popxl.float32),
        ((), popxl.uint32),
        ((), popxl.uint32),
    ]


@pytest.mark.parametrize("dtype", [popxl.float16, popxl.int32, popxl.uint32, popxl.bool])
def test_a_stash_takes_any_dtype(device, dtype):
    xs = np.abs(random(STEPS, 5) * 2).round().astype(dtype.as_numpy())
    with pipelined() as (ir, pipeline):
        with pipeline.stage(0):
            x_stream, x = load(5, dtype=dtype)
        with pipeline.stage(1):
            streams = store(pipeline.stash_and_restore_tensor(x))
    np.testing.assert_array_equal(run(ir, device, streams, {x_stream: xs})[0], xs)


def test_activations_may_be_scalars_and_be_added_after_the_call(device):
    xs = random(STEPS)
    with pipelined() as (ir, pipeline):
        with pipeline.stage(0):
            x_stream, x = load()
            graph = ir.create_graph(lambda x: ops.sin(x * x), x)
            site = ops.call_with_info(graph, x)
        with pipeline.stage(1):
            gradient = addons.autodiff(graph)
            saved = pipeline.stash_and_restore_activations(site, gradient.grad_graph_info)
            streams = store(*gradient.call(1.0, args=saved))
    assert_close(run(ir, device, streams, {x_stream: xs})[0], 2 * xs * np.cos(xs * xs))


def test_a_pipeline_runs_in_a_subgraph_and_needs_no_sequence(device):
    def accumulate(total: popxl.TensorByRef):
        with addons.pipelined_execution(STEPS) as pipeline:
            with pipeline.stage(0):
                x = ops.host_load(stream)
                with popxl.io_tiles():
                    x = ops.io_tile_copy(x)  # at once, unlike a copy between IPUs
                x = (ops.io_tile_copy(x) * 2).copy_to_ipu(1)
            with pipeline.stage(1), popxl.ipu(1):
                total += x

    ir, xs = popxl.Ir(), random(STEPS, 2)
    ir.num_host_transfers, ir._pb_ir.getSessionOptions().numIOTiles = STEPS, 32
    with ir.main_graph:
        stream, total = popxl.h2d_stream((2,), popxl.float32), popxl.variable(random(2))
        ops.call(ir.create_graph(accumulate, total), total)
    with popxl.Session(ir, device) as session:
        session.run({stream: xs})
    assert_close(session.get_tensor_data(total), random(2) + 2 * xs.sum(0))


def test_the_block_keeps_its_place_in_a_sequence(device):
    with program() as ir:
        w = popxl.variable(random(2))
        ops.var_updates.accumulator_scale_(w, 3.0)
        with addons.pipelined_execution(4) as pipeline, pipeline.stage(0):
            w += 1
        streams = store(w * 2)
    assert_close(run(ir, device, streams)[0], (random(2) * 3 + 4) * 2)


@pytest.mark.parametrize(
    "is_copied, reader, lead, fix",
    [
        (False, 1, 1, r"copy_to_ipu in stage 0, or read .*from_stage=0"),
        (False, 2, 2, r"Read pipeline\.stash_and_restore_tensor\(t, from_stage=0\)"),
        (True, 2, 1, r"copy_to_ipu in stage 1, or read .*from_stage=1"),
        (True, 0, -1, "Use it in stage 1"),
    ],
)
def test_an_unstashed_read_warns_and_gets_the_newest_value(device, is_copied, reader, lead, fix):
    xs = random(STEPS, 2)
    with pytest.warns(PortabilityWarning, match=fix) as caught, pipelined() as (ir, pipeline):
        with pipeline.stage(0):
            x_stream, x = load(2)
            x = x.copy_to_ipu(1) if is_copied else x
        for stage in range(3):
            with pipeline.stage(stage):
                ops.init((), popxl.float32)
        with pipeline.stage(reader):
            streams = store(x * 1)
    (warning,) = caught
    assert "store(x * 1)" in linecache.getline(warning.filename, warning.lineno)
    (seen,) = run(ir, device, streams, {x_stream: xs})
    batch = np.minimum(np.arange(STEPS) + lead, STEPS - 1)
    assert_close(seen[batch >= 0], xs[batch[batch >= 0]])
    assert device != "ipu_model" or np.isnan(seen[batch < 0]).all()


def compute(pipeline, *stages):
    """Give each stage an op, and return the last result."""
    for stage in stages:
        with pipeline.stage(stage):
            t = ops.init((2,), popxl.float32)
    return t


def only_transfers(pipeline):
    compute(pipeline, 1)
    with pipeline.stage(0):
        x = load(2)[1]
        store(x)
        x.copy_to_ipu(1)


def stash(pipeline, t, stage, **options):
    with pipeline.stage(stage):
        pipeline.stash_and_restore_tensor(t, **options)


@pytest.mark.parametrize(
    "block, error, message",
    [
        (lambda p: compute(p, 0) * 2, RuntimeError, "mul is in no stage"),
        (lambda p: p.stash_and_restore_tensor(compute(p, 0)), RuntimeError, "stash is in no stage"),
        (lambda p: stash(p, popxl.variable(1.0), 1), RuntimeError, "from_stage"),
        (lambda p: stash(p, compute(p, 0), 0), TypeError, "later stage, not in 0"),
        (lambda p: stash(p, compute(p, 0), 1, from_stage=2), TypeError, "later stage, not in 1"),
        (lambda p: compute(p, 0, 1, 2, 3), ValueError, "at least 8 steps, not 7"),
        (lambda p: compute(p, 0, 2), ValueError, r"without gaps.*\[0, 2\]"),
        (lambda p: compute(p, 1), ValueError, "from 0"),
        (lambda p: None, ValueError, "from 0"),
        (only_transfers, ValueError, "Stage 0 needs an op besides"),
    ],
)
def test_a_malformed_block_is_refused(block, error, message):
    with pytest.raises(error, match=message), pipelined() as (_, pipeline):
        block(pipeline)


@pytest.mark.parametrize(
    "block, message",
    [
        (lambda p: stash(p, compute(p, 0), 1), "must be in the main graph"),
        (lambda p: popxl.graph_output(compute(p, 0)), "cannot be an output"),
    ],
)
def test_a_block_in_a_subgraph_has_no_stash_and_no_output(block, message):
    def build():
        with addons.pipelined_execution(4) as pipeline:
            block(pipeline)

    with pytest.raises(ValueError, match=message):
        popxl.Ir().create_graph(build)


def test_activations_of_a_call_outside_the_block_are_refused():
    with program() as ir:
        graph = ir.create_graph(lambda x: ops.sin(x), spec())
        info, site = addons.autodiff(graph).grad_graph_info, ops.call_with_info(graph, 1.0)
        refusal = pytest.raises(RuntimeError, match=r"call of .* is in no stage")
        with refusal, addons.pipelined_execution(4) as pipeline, pipeline.stage(0):
            pipeline.stash_and_restore_activations(site, info)


def test_a_tensor_made_inside_does_not_exist_afterwards():
    with program() as ir:
        with addons.pipelined_execution(4) as pipeline:
            t = compute(pipeline, 0)
        assert t not in ir.main_graph.tensors
        with pytest.raises(ValueError, match=r"pipeline.* is not in the main graph"):
            store(t)
