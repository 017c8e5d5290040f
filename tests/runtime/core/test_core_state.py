"""Groupings, variables, remote buffers, sharding and streams."""

import numpy as np
import popxl
import pytest
import torch
from core_programs import assert_close, evaluate, per_replica, program, random, store
from popart import popart_exception
from popxl import ops
from popxl.ops import collectives


@pytest.mark.parametrize(
    "stride, size, assignment, transposed",
    [
        (1, None, "00000000", "01234567"),
        (1, 1, "01234567", "00000000"),
        (1, 4, "00001111", "01230123"),
        (4, 2, "01230123", "00001111"),
        (2, 2, "01012323", "00110011"),
    ],
)
def test_groupings(stride, size, assignment, transposed):
    ir = popxl.Ir(replication=8)
    grouping = ir.replica_grouping(stride, size)
    assert grouping == ir.replica_grouping_from_assignments(list(map(int, assignment)))
    assert (grouping.stride, grouping.num_groups) == (stride, len(set(assignment)))
    assert grouping.transpose().assignment == list(map(int, transposed))
    assert grouping.transpose().is_const == (transposed != "00110011")


@pytest.mark.parametrize(
    "exception, use",
    [
        (ValueError, "ir.replica_grouping(3)"),
        (ValueError, "ir.replica_grouping(0)"),
        (ValueError, "ir.replica_grouping(2, 4)"),
        (ValueError, "ir.replica_grouping_from_assignments([0, 1])"),
        (ValueError, "ir.replica_grouping_from_assignments([1, 1, 0, 0])"),
        (ValueError, "ir.replica_grouping_from_assignments([0, 0, 0, 1])"),
        (NotImplementedError, "uneven.stride"),
        (NotImplementedError, "ops.collectives.replicated_all_reduce(t, group=uneven)"),
        (TypeError, "hash(uneven)"),
        (TypeError, "uneven == None"),
        (popart_exception, "variable([1, 2, 3], replica_grouping=uneven)"),
        (ValueError, "variable(1, retrieval_mode='some')"),
        (ValueError, "remote_buffer((6,), float32, 0)"),
        (ValueError, "ops.remote_store(remote_buffer((6,), float32), 0, t)"),
        (ValueError, "ops.remote_store(remote_buffer((2, 3), float16), 0, t)"),
        (ValueError, "ops.remote_load_(replica_sharded_buffer((24,), float32), 0, t)"),
        (ValueError, "-remote_variable([1], remote_buffer((1,), int32))"),
        (ValueError, "replica_sharded_buffer((6,), float32, shard_over=3)"),
        (ValueError, "remote_replica_sharded_variable([1] * 8, remote_buffer((3,), int32))"),
        (ValueError, "remote_replica_sharded_variable([1], replica_sharded_buffer((2,), int32))"),
        (
            popart_exception,
            "replica_sharded_variable([1])[1] + replica_sharded_variable([1, 2])[1]",
        ),
        (ValueError, "ops.host_store(d2h_stream((6,), float32), t)"),
        (TypeError, "ops.host_load(d2h_stream((6,), float32))"),
    ],
)
def test_misuse(exception, use):
    with program(4) as ir:
        uneven = ir.replica_grouping_from_assignments([0, 1, 1, 0])
        names = {"ir": ir, "uneven": uneven, "t": popxl.variable(random(2, 3))}
        with pytest.raises(exception):
            eval(use, {**vars(popxl), **names})


@pytest.mark.parametrize(
    "data, options, dtype",
    [
        (0, {}, popxl.int32),
        ([0.5], {}, popxl.float32),
        (np.uint64(1), {}, popxl.uint32),
        (torch.ones(2, dtype=torch.int64), {"downcast": False}, popxl.int64),
        (1, {"dtype": popxl.half}, popxl.float16),
    ],
)
def test_host_data_narrows(data, options, dtype):
    with program():
        assert popxl.constant(data, **options).dtype is dtype
    assert popxl.utils.to_numpy(data, **options).dtype == dtype.as_numpy()


def test_replicas_start_with_their_groups_row_and_are_never_synchronised(device):
    with program(4) as ir:
        grouping = ir.replica_grouping_from_assignments([0, 1, 1, 0])
        first, every = (
            popxl.variable([10, 20], replica_grouping=grouping, retrieval_mode=mode)
            for mode in ("one_per_group", "all_replicas")
        )
        for variable in (first, every):
            variable += per_replica([1, 2, 3, 4])
    assert (first.shape, first.shape_on_host) == ((), (2,))
    with popxl.Session(ir, device) as session:
        assert session.get_tensor_data(every).tolist() == [10, 20, 20, 10]
        session.run(), session.run()
        assert session.get_tensor_data(first).tolist() == [12, 24]
        assert session.get_tensor_data(every).tolist() == [12, 24, 26, 18]
        with pytest.raises(NotImplementedError):
            session.write_variable_data(every, np.zeros(2, np.int32))


def test_a_remote_variable_changes_only_once_stored(device):
    with program(2) as ir:
        buffer = popxl.remote_buffer((), popxl.int32, 2)
        options = {"retrieval_mode": "all_replicas"}
        slots = [popxl.remote_variable(n, buffer, i, **options) for i, n in enumerate((10, 20))]
        offset, one = per_replica([1, 0]), popxl.constant(1)
        ops.add_(ops.remote_load(buffer, 0), one)
        loaded = ops.remote_load_(buffer, offset, ops.init((), popxl.int32))
        ops.remote_store(buffer, offset, ops.add_(loaded, one))
    with popxl.Session(ir, device) as session:
        session.run(), session.run()
    assert [session.get_tensor_data(slot).tolist() for slot in slots] == [[10, 12], [22, 20]]


def test_a_remote_variable_must_lie_within_its_buffer(device):
    with program() as ir:
        buffer = popxl.remote_buffer((), popxl.int32, 2)
        popxl.remote_variable(1, buffer, 2)
        with pytest.raises(popart_exception, match="outside"):
            evaluate(ir, device, ops.remote_load(buffer, 0))


@pytest.mark.parametrize("remote", [False, True])
@pytest.mark.parametrize("stride, size, shards", [(1, 4, 4), (1, 4, 2), (2, 2, 2), (1, 1, 1)])
def test_sharded_variables_are_whole_on_the_host(device, remote, stride, size, shards):
    with program(4) as ir:
        grouping, holders = ir.replica_grouping(stride, size), ir.replica_grouping(stride, shards)
        rows = random(grouping.num_groups, 3, 3)
        data, options = rows.squeeze(), {"replica_grouping": grouping}
        if remote:
            buffer = popxl.replica_sharded_buffer(data.shape, popxl.float32, grouping, shards)
            handle = popxl.remote_replica_sharded_variable(data, buffer, **options)
            shard = ops.remote_load(buffer, 0)
        else:
            handle, shard = popxl.replica_sharded_variable(data, shard_over=shards, **options)
        assert (shard.shape, ops.exp(shard).meta_shape) == ((-(-9 // shards),), (3, 3))
        whole = collectives.replicated_all_gather(shard, group=holders)
        shard += collectives.replicated_reduce_scatter(whole, "add", holders, True)
        if remote:
            ops.remote_store(buffer, 0, shard)
        stream = store(whole)
    with popxl.Session(ir, device) as session:
        assert_close(session.run()[stream], rows[grouping.assignment])
    assert_close(session.get_tensor_data(handle), data * (1 + shards))


def test_a_plain_buffer_takes_slices_that_end_in_padding(device):
    with program(4) as ir:
        buffer = popxl.remote_buffer((2,), popxl.float32)
        popxl.remote_replica_sharded_variable(random(5), buffer)
        whole = collectives.replicated_all_gather(ops.remote_load(buffer, 0))
        assert_close(evaluate(ir, device, whole)[0], [random(5)] * 4)


@pytest.mark.parametrize(
    "transfers, replicas, shape", [(1, 1, (5,)), (3, 1, (3, 5)), (1, 4, (4, 5)), (3, 4, (3, 4, 5))]
)
def test_stream_axes_of_size_one_are_left_out(device, transfers, replicas, shape):
    with program(replicas) as ir:
        ir.num_host_transfers = transfers
        source, sink = popxl.h2d_stream([5], popxl.float32), popxl.d2h_stream([5], popxl.float32)
        ops.repeat(ir.create_graph(lambda: ops.host_store(sink, -ops.host_load(source))), transfers)
    with popxl.Session(ir, device) as session:
        assert session._full_input_shape((5,)) == shape
        assert_close(session.run({source: random(*shape).astype(float)})[sink], -random(*shape))


def test_cursors_wrap_and_start_afresh_and_inputs_are_checked(device):
    with program() as ir:
        ir.num_host_transfers = 2
        source, unused = (popxl.h2d_stream([2], popxl.float16) for _ in range(2))
        sinks = [store(ops.host_load(source)) for _ in range(3)]
    data = random(3, 2).astype(np.float16)
    with popxl.Session(ir, device) as session:
        assert session.expected_inputs() == {source}
        for _ in range(2):
            outputs = session.create_host_outputs()
            session.run_with_outputs({source: data}, outputs)
            assert_close(np.array([outputs[sink][0] for sink in sinks]), data[[0, 1, 0]])
        for inputs in ({}, {source: data, unused: data}, {source: data[:1]}, {source: data.T}):
            with pytest.raises(ValueError):
                session.run(inputs)
        with pytest.raises(popart_exception):
            session.run({source: random(2, 2)})


@pytest.mark.parametrize(
    "assignment, refined",
    [("00110011", "00112233"), ("01101001", "01234567"), ("01012323", "01012323")],
)
def test_the_constant_refinement_of_a_grouping(assignment, refined):
    grouping = popxl.Ir(8).replica_grouping_from_assignments(list(map(int, assignment)))
    assert grouping.const_rg.assignment == list(map(int, refined))
    assert (grouping.const_rg is grouping) == grouping.is_const
    assert grouping != popxl.Ir(8).replica_grouping_from_assignments(grouping.assignment)


def test_a_group_of_one_reports_a_stride_of_one():
    assert popxl.Ir(8).replica_grouping(4, 1).stride == 1


def test_a_buffer_can_be_redefined_until_there_is_a_session(device):
    with program() as ir:
        first, buffer = (popxl.remote_buffer([1], popxl.int32) for _ in range(2))
        buffer.set_remote_buffer_info(popxl.float32, (2, 3), 4)
        ops.remote_store(buffer, 3, popxl.variable(random(2, 3)))
        assert_close(evaluate(ir, device, ops.remote_load(buffer, 3))[0], random(2, 3))
    assert (first.remote_buffer_id, buffer.remote_buffer_id, buffer.entries) == (1, 2, 4)
    with pytest.raises(RuntimeError):
        buffer.entries = 5


def test_streams_belong_to_the_ir_wherever_they_are_made(device):
    def echo():
        streams.extend(make([], popxl.int32, "s") for make in (popxl.h2d_stream, popxl.d2h_stream))
        ops.host_store(streams[1], ops.host_load(streams[0]))

    with program(2) as ir:
        streams, _ = [], popxl.d2h_stream([], popxl.int32)
        ops.call(ir.create_graph(echo))
    source, sink = streams
    assert (source.tensor_id, source.spec) == ("s", popxl.TensorSpec((), popxl.int32))
    assert sink.tensor_id.startswith("s__t") and ir.get_all_d2h_streams() == {sink}
    with popxl.Session(ir, device) as session:
        for data in (np.array([4, 5]), np.array([[4], [5]]), torch.tensor([4, 5])):
            assert session.run({source: data})[sink].tolist() == [4, 5]
        with pytest.raises(popart_exception):
            session.run({source: np.array([4, 5])}, downcast_inputs=False)
        with pytest.raises(ValueError):
            session.run_with_outputs({source: np.array([4, 5])}, {})
