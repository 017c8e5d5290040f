"""Replicated tensor sharding: each member of a group holds one flat slice of a shared value."""

from typing import Callable, List, Optional, Tuple

import popxl
from popxl import ops
from popxl.replica_grouping import _or_all_replicas
from popxl_addons._accumulation import warn_if_counter
from popxl_addons._placement import tile_set
from popxl_addons.graph import GraphWithNamedArgs, _input_like
from popxl_addons.named_replica_grouping import NamedReplicaGrouping, fill_none_group
from popxl_addons.named_tensors import NamedTensors


def replica_sharded_spec(t: popxl.Tensor, shard_over: popxl.ReplicaGrouping) -> popxl.TensorSpec:
    """The spec of one shard of `t`, or its own spec if it is sharded already or cannot be."""
    if t.meta_shape or not _can_shard(t, shard_over):
        return t.spec
    return popxl.TensorSpec((t.nelms // shard_over.group_size,), t.dtype, t.shape)


def gather_replica_sharded_tensor(
    t: popxl.Tensor,
    use_io_tiles: bool = False,
    replica_group: Optional[popxl.ReplicaGrouping] = None,
) -> popxl.Tensor:
    """The whole value of a shard. With `use_io_tiles` it moves from IO to compute tiles."""
    if t.meta_shape:
        with tile_set(use_io_tiles):
            t = ops.collectives.replicated_all_gather(t, group=replica_group)
    return ops.io_tile_copy(t) if use_io_tiles and t.tile_set != "Compute" else t


def reduce_replica_sharded_tensor(
    t: popxl.Tensor,
    op: str = "add",
    replica_group: Optional[popxl.ReplicaGrouping] = None,
    shard_group: Optional[popxl.ReplicaGrouping] = None,
) -> popxl.Tensor:
    """Reduce over `replica_group`, and keep this replica's shard if `shard_group` divides it."""
    warn_if_counter(t, "reduced")
    _require_add_or_mean(op)
    replica_group = _or_all_replicas(replica_group)
    shard_group = fill_none_group(shard_group, replica_group)
    sharded = _can_shard(t, shard_group)
    if sharded and shard_group == replica_group:
        return ops.collectives.replicated_reduce_scatter(
            t, op, replica_group, configure_output_for_replicated_tensor_sharding=True
        )
    if replica_group.group_size > 1:
        t = ops.collectives.replicated_all_reduce(t, op, replica_group)
    return ops.collectives.replica_sharded_slice(t, shard_group) if sharded else t


def all_gather_replica_sharded_graph(
    tensors: NamedTensors,
    use_io_tiles: bool = False,
    replica_groups: Optional[NamedReplicaGrouping] = None,
) -> Tuple[GraphWithNamedArgs, List[str]]:
    """A graph that gathers tensors like these, and the names of its outputs."""

    def gather(key: str, t: popxl.Tensor) -> popxl.Tensor:
        group = None if replica_groups is None else replica_groups[key]
        return gather_replica_sharded_tensor(t, use_io_tiles, group)

    return _per_tensor_graph("all_gather_replica_sharded", tensors, gather)


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: str = "add",
    use_io_tiles: bool = False,
    shard_groups: Optional[NamedReplicaGrouping] = None,
    replica_group: Optional[popxl.ReplicaGrouping] = None,
) -> Tuple[GraphWithNamedArgs, List[str]]:
    """A graph that reduces and shards tensors like these, and the names of its outputs."""
    groups = {} if shard_groups is None else shard_groups.to_dict()

    def reduce(key: str, t: popxl.Tensor) -> popxl.Tensor:
        with tile_set(use_io_tiles):
            t = ops.io_tile_copy(t) if use_io_tiles else t
            return reduce_replica_sharded_tensor(t, op, replica_group, groups.get(key))

    return _per_tensor_graph("reduce_replica_sharded", tensors, reduce)


def _require_add_or_mean(op: str) -> str:
    if op not in ("add", "mean"):
        raise ValueError(f"op must be 'add' or 'mean', not {op!r}.")
    return op


def _can_shard(t: popxl.Tensor, group: popxl.ReplicaGrouping) -> bool:
    return group.group_size > 1 and t.nelms % group.group_size == 0


def _per_tensor_graph(
    name: str, templates: NamedTensors, fn: Callable[[str, popxl.Tensor], popxl.Tensor]
) -> Tuple[GraphWithNamedArgs, List[str]]:
    keys, leaves = templates.unpack()
    graph = popxl.gir().create_empty_graph(name)
    with graph:
        inputs = [_input_like(t, key) for key, t in zip(keys, leaves)]
        for key, t in zip(keys, inputs):
            popxl.graph_output(fn(key, t))
    return GraphWithNamedArgs(graph, NamedTensors.pack(keys, inputs)), keys
