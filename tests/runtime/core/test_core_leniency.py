"""Shapes that the SDK lets pass, and names on which its programs rely."""

import popart
import popxl
import pytest
from core_programs import assert_close, program, random, store
from popxl import ops
from popxl.ops import collectives


@pytest.mark.parametrize(
    "op, suffix",
    [
        (collectives.replica_sharded_slice, "_sharded_slice"),
        (collectives.replicated_reduce_scatter, "_reduce_scattered"),
        (collectives.replicated_all_reduce, "_all_reduce"),
        (collectives.replicated_all_reduce_, "_all_reduce"),
    ],
)
def test_a_collective_names_its_result_after_its_input(op, suffix):
    with program(2):
        assert op(popxl.variable(random(4), name="w")).name == f"w{suffix}"


def test_rename_names_a_copy():
    with program():
        t = popxl.variable(random(4), name="old")
        assert (ops.rename(t, output_name="new").name, t.name) == ("new", "old")


@pytest.mark.parametrize("sharded", [False, True])
def test_a_remote_variable_of_one_group_may_have_a_leading_axis_of_one(device, sharded):
    data, written = random(1, 2, 3), random(1, 2, 3, seed=1)
    with program(2) as ir:
        if sharded:
            buffer = popxl.replica_sharded_buffer((2, 3), popxl.float32)
            handle = popxl.remote_replica_sharded_variable(data, buffer)
        else:
            buffer = popxl.remote_buffer((2, 3), popxl.float32)
            handle = popxl.remote_variable(data, buffer)
        loaded = ops.remote_load(buffer, 0)
        stream = store(collectives.replicated_all_gather(loaded) if sharded else loaded)
        ops.remote_store(buffer, 0, loaded + loaded)
    with popxl.Session(ir, device) as session:
        assert_close(session.run()[stream], [data[0]] * 2)
        assert_close(session.get_tensor_data(handle), 2 * data)
        session.write_variable_data(handle, written)
        assert_close(session.run()[stream], [written[0]] * 2)


def test_no_other_remote_variable_may_differ_from_its_buffer():
    with program(2) as ir:
        buffer, apart = popxl.remote_buffer((3,), popxl.float32), ir.replica_grouping(group_size=1)
        for data, options in [
            (random(2, 1, 3), {"replica_grouping": apart}),
            (random(1, 3), {"dtype": popxl.float16}),
            (random(1, 1, 3), {}),
            (random(3, 1), {}),
        ]:
            with pytest.raises(ValueError, match="does not fit"):
                popxl.remote_variable(data, buffer, **options)


def test_popart_has_the_kinds_of_group():
    kinds = [kind.name for kind in popart.CommGroupType]
    assert kinds == ["All", "Consecutive", "Orthogonal", "Ungrouped"]
