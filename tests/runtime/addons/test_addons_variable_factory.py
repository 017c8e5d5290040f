import itertools

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch
from addons_programs import assert_close, program, random, run, store


def counting():
    count = itertools.count()
    return lambda: np.full(2, next(count), np.float32)


def test_a_callable_loses_its_first_result_and_empty_consumes_nothing():
    with program(4) as ir:
        factory = addons.VariableFactory(counting(), replica_grouping=ir.replica_grouping(2, 2))
    assert (factory.shape, factory.meta_shape, factory.dtype) == ((2,), None, popxl.float32)
    assert factory.next_data().tolist() == [[1, 1], [2, 2]]
    assert factory.next_data(empty=True).shape == (2, 2)
    assert factory.next_data().tolist() == [[3, 3], [4, 4]]


def test_empty_and_uniform_data_take_no_memory():
    shape = (10**6, 10**6)
    with program(2) as ir:
        each = ir.replica_grouping(group_size=1)
        factory = addons.VariableFactory(
            lambda: np.broadcast_to(1.5, shape), popxl.float16, replica_grouping=each
        )
        unequal = [np.broadcast_to(np.float32(k), (3,)) for k in range(2)]
        stacked = addons.VariableFactory(unequal, replica_grouping=each).next_data()
        assert factory.create_tensor("huge", empty=True).shape == shape
    for data in (factory.next_data(empty=True), factory.next_data()):
        assert (data.shape, data.strides, data.dtype) == ((2, *shape), (0, 0, 0), np.float16)
    assert data[1, 2, 3] == 1.5
    assert stacked.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_init_gives_each_group_its_item(device):
    data = random(2, 3)
    with program(4) as ir:
        grouping = ir.replica_grouping(stride=2)
        factories = addons.NamedVariableFactories(
            z=addons.VariableFactory(torch.from_numpy(data), replica_grouping=grouping),
            a=addons.VariableFactory(counting(), popxl.float16),
        )
        variables = factories.init("layer")
        streams = store(variables.z, variables.a, factories.init_zero().z)
    assert [(k, t.name) for k, t in variables.to_dict().items()] == [
        ("a", "layer.a"),
        ("z", "layer.z"),
    ]
    assert factories.replica_groupings.z == grouping
    z, a, zero = run(ir, device, streams)
    assert_close(z, data[[0, 1, 0, 1]])
    assert a.dtype == np.float16 and a.tolist() == [[1, 1]] * 4
    assert_close(zero, np.zeros((4, 3)))


def test_sharded_inputs_are_flat():
    with program(4) as ir, ir.create_empty_graph():
        whole, _ = addons.add_replica_sharded_variable_input("w", [random(2, 4)])
        half, factory = addons.add_replica_sharded_variable_input("h", [random(2, 4)], shard_over=2)
        plain, _ = addons.add_replica_sharded_variable_input("p", [random(2, 4)], shard_over=1)
        with pytest.raises(ValueError, match="must divide"):
            addons.add_replica_sharded_variable_input("odd", [random(3)])
    shapes = [(t.shape, t.meta_shape) for t in (whole, half, plain)]
    assert shapes == [((2,), (2, 4)), ((4,), (2, 4)), ((2, 4), ())]
    assert factory.next_data().shape == (2, 4)


@pytest.mark.parametrize("source", [3, [], [1.0], lambda shape: np.zeros(shape)])
def test_bad_sources_are_refused(source):
    with program(), pytest.raises(ValueError, match="'w'"):
        addons.VariableFactory(source, name="w")


def test_faults_in_later_items_are_named():
    with program():
        factory = addons.VariableFactory([random(2), random(3)], name="w")
        factory.create_tensor()
        with pytest.raises(ValueError, match="changed shape"):
            factory.create_tensor()
        with pytest.raises(ValueError, match="ran out"):
            factory.create_tensor()


def test_init_undef_is_poisoned_and_init_zero_starts_afresh_on_every_run():
    with program(2) as ir:
        factories = addons.NamedVariableFactories(
            s=addons.VariableFactory(counting(), shard_over=2)
        )
        zero = factories.init_zero().s
        zero += 1
        streams = store(zero, factories.init_undef().s)
    assert (zero.shape, zero.meta_shape) == ((1,), ())
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
        results = session.run()
    assert results[streams[0]].tolist() == [[1], [1]] and np.isnan(results[streams[1]]).all()


@pytest.mark.parametrize("remote", [False, True])
def test_a_memory_mapped_variable_lives_on_in_its_file(device, tmp_path, remote):
    def double(data):
        with program(2) as ir:
            each = ir.replica_grouping(group_size=1)
            factories = addons.NamedVariableFactories(
                w=addons.VariableFactory(data, replica_grouping=each)
            )
            if remote:
                buffers = addons.named_variable_buffers(factories)
                factories.init_remote(buffers, 0, "layer", memmap_dir=str(tmp_path / "new"))
                popxl.ops.remote_store(buffers.w, 0, popxl.ops.remote_load(buffers.w, 0) * 2)
            else:
                w = factories.init("layer", memmap_dir=str(tmp_path / "new")).w
                w += w
        run(ir, device, [])
        return np.fromfile(tmp_path / "new" / "layer.w.npy", np.float32).reshape(2, 3)

    assert_close(double(random(2, 3)), 2 * random(2, 3))
    assert_close(double(random(2, 3, seed=1)), 4 * random(2, 3))
    with pytest.raises(ValueError, match=r"layer.w.npy has 24 bytes"):
        double(random(2, 4))


def test_only_an_existing_file_is_read_only_and_it_consumes_no_item(tmp_path):
    with program():
        factory = addons.VariableFactory(counting())
        with pytest.raises(ValueError, match="needs a name"):
            factory.create_tensor(memmap_dir=tmp_path)
    first, again = (factory.next_memmap(tmp_path, "w", read_only_if_exists=True) for _ in range(2))
    assert (first.flags.writeable, again.flags.writeable, again.tolist()) == (True, False, [1, 1])
    assert factory.next_memmap(tmp_path, "blank", empty=True).shape == (2,)
    assert factory.next_data().tolist() == [2, 2]
    assert sorted(file.name for file in tmp_path.iterdir()) == ["blank.npy", "w.npy"]
