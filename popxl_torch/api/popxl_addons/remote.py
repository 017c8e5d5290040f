"""Trees of remote buffers, and transfers of whole trees."""

from typing import List, Mapping, NoReturn, Optional, Tuple, Union

import popxl
from popxl import ops
from popxl.replica_grouping import _or_all_replicas
from popxl_addons._placement import tile_set
from popxl_addons.dot_tree import DotTree
from popxl_addons.graph import GraphWithNamedArgs
from popxl_addons.named_tensors import NamedTensors
from popxl_addons.variable_factory import NamedVariableFactories, _shard_shape


class NamedRemoteBuffers(DotTree[popxl.RemoteBuffer]):
    """A tree of remote buffers."""


def create_remote_buffer(
    spec: popxl.TensorSpec,
    entries: int = 1,
    replica_group: Optional[popxl.ReplicaGrouping] = None,
    shard_over: Optional[int] = None,
) -> popxl.RemoteBuffer:
    """A buffer for tensors like `spec`, by default sharded over the whole group."""
    shape, meta_shape = tuple(spec.shape), spec.meta_shape
    group = _or_all_replicas(replica_group)
    shards = group.group_size if shard_over is None else shard_over
    if not meta_shape and shards != 1:
        shape, meta_shape = _shard_shape(shape, shards, group), shape
    buffer = popxl.remote_buffer(shape, spec.dtype, entries)
    if meta_shape:
        buffer.meta_shape = meta_shape
    return buffer


def named_variable_buffers(
    factories: NamedVariableFactories,
    entries: int = 1,
    shard_over_dict: Union[bool, int, Mapping[str, int]] = True,
) -> NamedRemoteBuffers:
    """A buffer for each factory.

    `shard_over_dict` is True (shard over the whole group), False (do not shard), a number of
    shards, or any of these by dotted name, where a missing name means the whole group.
    """

    def shards(key: str) -> Optional[int]:
        choice = shard_over_dict
        if isinstance(choice, Mapping):
            choice = choice.get(key, True)
        return None if choice is True else 1 if choice is False else choice

    buffers = {}
    for key, factory in factories.to_dict().items():
        spec = popxl.TensorSpec(factory.shape, factory.dtype, factory.meta_shape or ())
        buffers[key] = create_remote_buffer(spec, entries, factory.replica_grouping, shards(key))
    return NamedRemoteBuffers.from_dict(buffers)


def named_buffers(tensors: NamedTensors, entries: int = 1) -> NoReturn:
    """Refused, so that a program which runs here also runs on the SDK."""
    raise TypeError("named_buffers fails in Poplar SDK 3.4; use create_remote_buffer.")


def load_remote(
    buffers: NamedRemoteBuffers, entry: Union[int, popxl.Tensor] = 0, use_io_tiles: bool = False
) -> NamedTensors:
    """Load one entry of every buffer."""
    keys, leaves = buffers.unpack()
    with tile_set(use_io_tiles):
        loaded = [ops.remote_load(buffer, entry, key) for key, buffer in zip(keys, leaves)]
    return NamedTensors.pack(keys, loaded)


def store_remote(
    buffers: NamedRemoteBuffers,
    tensors: NamedTensors,
    entry: Union[int, popxl.Tensor] = 0,
    use_io_tiles: bool = False,
) -> None:
    """Store into one entry of every buffer the tensor of the same name."""
    with tile_set(use_io_tiles):
        for key, buffer in zip(*buffers.unpack()):
            ops.remote_store(buffer, entry, tensors[key])


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> Tuple[GraphWithNamedArgs, List[str]]:
    """A graph from an entry's index to its tensors, and the names of those outputs."""
    _reserve(buffers, entries)
    graph = popxl.gir().create_empty_graph("load_remote")
    with graph:
        entry = popxl.graph_input((), popxl.int32, "entry")
        keys, loaded = load_remote(buffers, entry, use_io_tiles).unpack()
        for t in loaded:
            popxl.graph_output(t)
    return GraphWithNamedArgs(graph), keys


def store_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> GraphWithNamedArgs:
    """A graph that takes an entry's index and stores its named inputs there."""
    _reserve(buffers, entries)
    graph = popxl.gir().create_empty_graph("store_remote")
    with graph:
        entry = popxl.graph_input((), popxl.int32, "entry")
        inputs = {
            key: popxl.graph_input(b.tensor_shape, b.tensor_dtype, key, meta_shape=b.meta_shape)
            for key, b in zip(*buffers.unpack())
        }
        args = NamedTensors.from_dict(inputs)
        store_remote(buffers, args, entry, use_io_tiles)
    return GraphWithNamedArgs(graph, args)


def _reserve(buffers: NamedRemoteBuffers, entries: int) -> None:
    for buffer in buffers.values_flat():
        buffer.entries = max(buffer.entries, entries)
