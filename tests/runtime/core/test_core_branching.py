"""Replicas that take different branches of a conditional."""

import numpy as np
import popxl
import pytest
import torch
import torch.distributed as dist
from core_programs import evaluate, per_replica, program, store
from popart import popart_exception
from popxl import ops
from popxl.ops import collectives

from popxl_torch import fast


def branch(flag, then, otherwise, x):
    graphs = [popxl.gir().create_graph(function, x) for function in (then, otherwise)]
    return ops.conditional(flag, *graphs, [x], [x])[0]


def total_of_pairs(x):
    return collectives.replicated_all_reduce(x, group=popxl.gir().replica_grouping(group_size=2))


def test_a_branch_changes_only_the_slots_of_replicas_that_take_it(device):
    def count(x):
        ops.remote_store(buffer, 0, ops.add_(ops.remote_load(buffer, 0), x))
        return x

    with program(3) as ir:
        buffer = popxl.remote_buffer((), popxl.int32)
        slot = popxl.remote_variable(10, buffer, retrieval_mode="all_replicas")
        flags = popxl.h2d_stream((), popxl.bool)
        results = store(branch(ops.host_load(flags), count, ops.negate, popxl.variable(1)))
    with popxl.Session(ir, device) as session:
        assert session.run({flags: np.array([True, False, True])})[results].tolist() == [1, -1, 1]
        session.run({flags: np.array([False, False, True])})
        assert session.get_tensor_data(slot).tolist() == [11, 10, 12]


def test_whole_groups_may_skip_a_collective_but_not_single_members(device):
    def results(flags):
        with program(4) as ir:
            y = branch(per_replica(flags), total_of_pairs, ops.negate, per_replica([1, 2, 3, 4]))
            return evaluate(ir, device, y)[0].tolist()

    assert results([False, False, True, True]) == [-1, -2, 7, 7]
    with pytest.raises(popart_exception, match="different branches"):
        results([True, False, True, True])


def test_replicas_that_must_agree_still_hold_one_tensor():
    def update(x):
        ops.remote_store(buffer, 0, ops.remote_load(buffer, 0) + total_of_pairs(x))
        return x

    with program(2) as ir:
        buffer = popxl.remote_buffer((2,), popxl.float32)
        weight = popxl.remote_variable([1.0, 2.0], buffer)
        flag = ops.host_load(popxl.h2d_stream((), popxl.bool))
        branch(flag, update, ops.negate, per_replica([1.0, 2.0]))
    read = popxl.Session(ir, fast.Device())._executable.read
    assert read(weight._core, 0).data_ptr() == read(weight._core, 1).data_ptr()


def _instance(rank, rendezvous):
    dist.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POPDIST_NUM_TOTAL_REPLICAS", "4")
        ir = popxl.Ir(replication="popdist")
    assert (ir.replication_factor, ir.instance_replication_factor) == (4, 2)

    def total_across(x):
        return collectives.replicated_all_reduce(x, group=ir.replica_grouping(stride=2))

    with ir.main_graph:
        flags, x = popxl.h2d_stream((), popxl.bool), per_replica([1, 2, 3, 4])
        results = store(branch(ops.host_load(flags), total_across, ops.negate, x))
    for device in (fast.Device(), "ipu_model"):
        with popxl.Session(ir, device) as session:
            own = session.run({flags: np.array([True, False])})[results]
            assert own.tolist() == [[4, -2], [4, -4]][rank]
            assert session.get_tensor_data(x).tolist() == [1, 2, 3, 4]
    with pytest.raises(popart_exception, match="different branches"), session:
        session.run({flags: np.array([rank == 0, False])})
    dist.destroy_process_group()


@pytest.mark.slow
def test_groups_that_span_processes(tmp_path):

    torch.multiprocessing.spawn(_instance, (tmp_path / "rendezvous",), nprocs=2)
