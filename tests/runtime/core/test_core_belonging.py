"""What was made for one Ir, or for one number of replicas, and is then used with another."""

import numpy as np
import popart
import popxl
import pytest
from core_programs import assert_close, evaluate, program, random
from popxl import ops
from popxl.ops import collectives
from popxl_addons.layers import LayerNorm


def test_an_omitted_grouping_follows_a_later_replication_factor(device):
    data = random(3)
    with program() as ir:
        w, buffer = popxl.variable(data), popxl.remote_buffer([3], popxl.float32)
        popxl.remote_variable(data, buffer)
        total = collectives.replicated_all_reduce(w + ops.remote_load(buffer, 0))
        ones = LayerNorm().create_graph(w.reshape((1, 3)))[0].init().weight
    ir.replication_factor = 4
    total, ones = evaluate(ir, device, total, ones)
    assert_close(total, [8 * data] * 4)
    assert_close(ones, np.ones((4, 3)))
    assert w.replica_grouping == ir.replica_grouping()


@pytest.mark.parametrize(
    "build",
    [
        lambda t: t + popxl.variable(random(2), replica_grouping=t.ir.replica_grouping(2)),
        lambda t: popxl.replica_sharded_variable(random(4))[1] + 1,
        lambda t: collectives.replicated_all_gather(t),
        lambda t: collectives.replicated_reduce_scatter(t),
        lambda t: collectives.replicated_all_reduce(t, group=t.ir.replica_grouping(group_size=2)),
    ],
)
def test_what_depended_on_an_earlier_replication_factor_is_refused(device, build):
    with program(2) as ir:
        build(popxl.constant(random(4)))
    ir.replication_factor = 4
    with pytest.raises(popart.popart_exception, match=r"belonging.py:\d+ .* factor of 2"):
        popxl.Session(ir, device)


@pytest.mark.parametrize(
    "use",
    [
        lambda buffer: ops.remote_load(buffer, 0),
        lambda buffer: ops.remote_store(buffer, 0, popxl.constant(1.0)),
        lambda buffer: popxl.remote_variable(1.0, buffer),
    ],
)
def test_a_remote_buffer_serves_one_ir(use):
    with program():
        buffer = popxl.remote_buffer((), popxl.float32)
        use(buffer)
    with program(), pytest.raises(ValueError, match="another Ir"):
        use(buffer)


def test_a_session_reads_and_writes_only_its_own_variables(device):
    with program():
        foreign = popxl.variable(1)
    with program() as ir:
        own = popxl.variable(1)
        own += 1
    session = popxl.Session(ir, device)
    with pytest.raises(ValueError, match="another Ir"):
        session.get_tensor_data(foreign)
    with pytest.raises(ValueError, match="another Ir"):
        session.write_variables_data({own: 5, foreign: 5})
    assert session.get_tensor_data(own) == 1
