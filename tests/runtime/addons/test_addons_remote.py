import numpy as np
import popxl
import popxl_addons as addons
import pytest
from addons_programs import assert_close, per_replica, program, random, run, spec, store
from popxl_addons import NamedTensors, rts
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.remote import load_remote, store_remote


def factories_of(grouping=None, **sources):
    return addons.NamedVariableFactories.from_dict(
        {k: addons.VariableFactory(v, replica_grouping=grouping) for k, v in sources.items()}
    )


@pytest.mark.parametrize(
    ("choice", "shapes"),
    [
        (True, [(2,), (1,)]),
        (False, [(2, 4), (4,)]),
        (2, [(4,), (2,)]),
        ({"w": 1}, [(2, 4), (1,)]),
        ({"w": False, "b": True}, [(2, 4), (1,)]),
    ],
)
def test_buffers_shard_as_asked(choice, shapes):
    with program(4):
        factories = factories_of(w=[random(2, 4)], b=[random(4)])
        buffers = addons.named_variable_buffers(factories, 3, choice)
    assert [b.tensor_shape for b in buffers.values_flat()] == shapes
    assert bool(buffers.b.meta_shape) == (choice is not False)
    assert buffers.w.entries == 3


def test_impossible_buffers_are_refused():
    with program(4):
        for shape, shard_over in [((6,), None), ((6,), 3)]:
            with pytest.raises(ValueError, match="must divide"):
                addons.create_remote_buffer(spec(*shape), shard_over=shard_over)
        with pytest.raises(TypeError):
            addons.named_buffers(NamedTensors())


@pytest.mark.parametrize("as_graphs", [False, True])
def test_loading_and_storing_touch_one_entry(device, as_graphs):
    w, b = random(3, 2, 2), random(3, 2)
    with program() as ir:
        factories = factories_of(w=w, b=b)
        buffers = addons.named_variable_buffers(factories, 1 if as_graphs else 3)
        if as_graphs:
            load, names = addons.load_remote_graph(buffers, 3)
            doubled = NamedTensors.pack(names, load.call(1)).map(lambda t: t * 2)
            addons.store_remote_graph(buffers).bind(doubled).call(2)
            assert names == ["b", "w"]
        else:
            store_remote(buffers, load_remote(buffers, 1).map(lambda t: t * 2), 2)
        layers = [factories.init_remote(buffers, k, f"layer{k}") for k in range(3)]
    with popxl.Session(ir, device) as session:
        session.run()
    for name, data in (("w", w), ("b", b)):
        found = np.stack([session.get_tensor_data(layer[name]) for layer in layers])
        assert_close(found, [data[0], data[1], 2 * data[1]])


@pytest.mark.parametrize("use_io_tiles", [False, True])
def test_sharded_variables_gather_to_their_groups_value(device, use_io_tiles):
    w, odd = random(2, 2, 3), random(2, 3)
    with program(4) as ir:
        ir._pb_ir.getSessionOptions().numIOTiles = 32
        factories = factories_of(ir.replica_grouping(stride=2), w=w, odd=odd)
        buffers = addons.named_variable_buffers(factories, shard_over_dict={"odd": 1})
        factories.init_remote(buffers)
        load, names = addons.load_remote_graph(buffers, use_io_tiles=use_io_tiles)
        shards = NamedTensors.pack(names, load.call(0))
        gather, names = rts.all_gather_replica_sharded_graph(
            shards, use_io_tiles, factories.replica_groupings
        )
        whole = NamedTensors.pack(names, gather.bind(shards).call())
        streams = store(whole.w, whole.odd)
    assert (shards.w.shape, shards.w.meta_shape) == ((3,), (2, 3))
    for found, data in zip(run(ir, device, streams), (w, odd)):
        assert_close(found, data[[0, 1, 0, 1]])


@pytest.mark.filterwarnings("ignore:host_store depends on the order")
@pytest.mark.parametrize("use_io_tiles", [False, True])
@pytest.mark.parametrize(("op", "reference"), [("add", np.sum), ("mean", np.mean)])
def test_reduction_leaves_each_replica_its_slice(device, op, reference, use_io_tiles):
    data = {"all": random(4, 2, 4), "odd": random(4, 3), "pairs": random(4, 6)}
    with program(4) as ir:
        ir._pb_ir.getSessionOptions().numIOTiles = 32
        tensors = NamedTensors.from_dict({k: per_replica(v) for k, v in data.items()})
        pairs = ir.replica_grouping(group_size=2)
        graph, names = rts.reduce_replica_sharded_graph(
            tensors, op, use_io_tiles, NamedReplicaGrouping(pairs=pairs)
        )
        reduced = NamedTensors.pack(names, graph.bind(tensors).call())
        assert reduced.pairs.spec == rts.replica_sharded_spec(tensors.pairs, pairs)
        assert reduced.odd.spec == rts.replica_sharded_spec(tensors.odd, pairs)
        streams = store(*reduced.values())
    found = dict(zip(names, run(ir, device, streams)))
    total = {k: reference(v, axis=0) for k, v in data.items()}
    assert_close(found["all"], total["all"].reshape(4, 2))
    assert_close(found["odd"], np.stack([total["odd"]] * 4))
    assert_close(found["pairs"], np.tile(total["pairs"].reshape(2, 3), (2, 1)))


def test_a_sharded_spec_keeps_its_shape_in_a_buffer_and_cannot_be_sharded_again():
    with program(4) as ir:
        shard = popxl.TensorSpec((6,), popxl.float16, (3, 4))
        buffer = addons.create_remote_buffer(shard, 2)
        loaded = popxl.ops.remote_load(buffer, 0)
        assert loaded.spec == shard == rts.replica_sharded_spec(loaded, ir.replica_grouping(2))
        whole = popxl.constant(random(4))
        assert rts.replica_sharded_spec(whole, ir.replica_grouping(group_size=1)) == whole.spec
        assert rts.gather_replica_sharded_tensor(whole) is whole
        with pytest.raises(KeyError, match="'b'"):
            groups = NamedReplicaGrouping(a=ir.replica_grouping(2))
            rts.all_gather_replica_sharded_graph(NamedTensors(a=loaded, b=loaded), False, groups)


def test_io_tiles_hold_what_is_loaded_and_reduced_but_not_what_is_gathered():
    with program(2):
        factories = factories_of(w=[random(4)], odd=[random(3)])
        buffers = addons.named_variable_buffers(factories, shard_over_dict={"odd": 1})
        loaded = load_remote(buffers, use_io_tiles=True)
        gather, names = rts.all_gather_replica_sharded_graph(loaded, True)
        whole = NamedTensors.pack(names, gather.bind(loaded).call())
        reduce, _ = rts.reduce_replica_sharded_graph(whole, use_io_tiles=True)
        passed = rts.gather_replica_sharded_tensor(whole.odd, use_io_tiles=True)
        stages = loaded.tensors, (*whole.tensors, passed), reduce.bind(whole).call()
    assert [{t.tile_set for t in stage} for stage in stages] == [{"IO"}, {"Compute"}, {"IO"}]
