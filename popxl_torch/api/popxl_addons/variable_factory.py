"""Recipes for variables, so that one graph can serve many sets of weights."""

import itertools
import math
import weakref
from pathlib import Path
from typing import Any, Callable, Iterable, Iterator, MutableMapping, Optional, Tuple, Union

import numpy as np
import popxl
from popxl import ops
from popxl.replica_grouping import _or_all_replicas
from popxl.utils import to_numpy
from popxl_addons._memmap import open_memmap
from popxl_addons.dot_tree import DotTree
from popxl_addons.named_replica_grouping import NamedReplicaGrouping
from popxl_addons.named_tensors import NamedTensors

from popxl_torch.engine.ir.notices import warn

DataSource = Union[Callable[[], Any], Iterable[Any]]

#: For each input that a factory made, how many different values the replicas hold.
_group_counts: MutableMapping[popxl.Tensor, int] = weakref.WeakKeyDictionary()


class VariableFactory:
    """Makes graph inputs and variables of one shape. Each item of data is one group's array."""

    def __init__(
        self,
        data_iter: DataSource,
        dtype: Optional[popxl.dtype] = None,
        name: Optional[str] = None,
        by_ref: bool = False,
        replica_grouping: Optional[popxl.ReplicaGrouping] = None,
        shard_over: int = 1,
    ) -> None:
        items = _iterate(data_iter, name)
        first: Any = next(items, None)
        if not hasattr(first, "shape"):
            raise ValueError(f"The data of {name!r} must be arrays, not {type(first).__name__}.")
        self.data_iter = itertools.chain([first], items)
        self._full_shape: Tuple[int, ...] = tuple(first.shape)

        self.dtype = popxl.dtype.as_dtype(first.dtype) if dtype is None else dtype
        self.name = name
        self.by_ref = by_ref
        self.replica_grouping = _or_all_replicas(replica_grouping)
        self.shape = _shard_shape(self._full_shape, shard_over, self.replica_grouping)
        self.meta_shape = self._full_shape if shard_over > 1 else None
        self._caveat = ""  # a warning about its grouping, which only variables are subject to

    def create_input(self, prefix: Optional[str] = None) -> popxl.Tensor:
        """Append an input to the current graph."""
        name = _join(prefix, self.name) or None
        t = popxl.graph_input(self.shape, self.dtype, name, self.by_ref, self.meta_shape)
        _group_counts[t] = self.replica_grouping.num_groups
        return t

    def create_tensor(
        self,
        name: Optional[str] = None,
        empty: bool = False,
        memmap_dir: Optional[str] = None,
        read_only_if_exists: bool = False,
    ) -> popxl.Variable:
        """Make an on-device variable."""
        name = name or self.name
        data = self._variable_data(name, empty, memmap_dir, read_only_if_exists)
        return popxl.variable(data, self.dtype, name, replica_grouping=self.replica_grouping)

    def create_remote_tensor(
        self,
        buffer: popxl.RemoteBuffer,
        entry: int,
        name: Optional[str] = None,
        empty: bool = False,
        memmap_dir: Optional[str] = None,
        read_only_if_exists: bool = False,
    ) -> popxl.Variable:
        """Make a variable that lives in one entry of a remote buffer."""
        name = name or self.name
        data = self._variable_data(name, empty, memmap_dir, read_only_if_exists)
        make = popxl.remote_replica_sharded_variable if buffer.meta_shape else popxl.remote_variable
        return make(data, buffer, entry, self.dtype, name, replica_grouping=self.replica_grouping)

    def next_data(self, empty: bool = False) -> np.ndarray:
        """One variable's host array. It takes no memory if it is empty or one repeated value."""
        groups, host_shape = self.replica_grouping.num_groups, self._host_shape
        if empty:
            return np.broadcast_to(np.zeros((), self.dtype.as_numpy()), host_shape)

        items = [self._next_item() for _ in range(groups)]
        if all(_is_broadcast(item) and item.flat[0] == items[0].flat[0] for item in items):
            return np.broadcast_to(np.array(items[0].flat[0], self.dtype.as_numpy()), host_shape)
        arrays = [to_numpy(item, self.dtype, copy=False) for item in items]
        return np.stack(arrays) if groups > 1 else arrays[0]

    def next_memmap(
        self, memmap_dir: str, name: str, empty: bool = False, read_only_if_exists: bool = False
    ) -> np.memmap:
        """A host array kept in the headerless file `<name>.npy`, which is reused if it exists."""
        return open_memmap(
            Path(memmap_dir, f"{name}.npy"),
            self._host_shape,
            np.dtype(self.dtype.as_numpy()),
            None if empty else self.next_data,
            read_only_if_exists,
        )

    @property
    def _host_shape(self) -> Tuple[int, ...]:
        groups = self.replica_grouping.num_groups
        return (groups, *self._full_shape) if groups > 1 else self._full_shape

    def _variable_data(
        self, name: Optional[str], empty: bool, memmap_dir: Optional[str], read_only: bool
    ) -> np.ndarray:
        if self._caveat:
            warn(self._caveat)
        if memmap_dir is None:
            return self.next_data(empty)
        if name is None:
            raise ValueError("A memory-mapped variable needs a name, which its file takes too.")
        return self.next_memmap(memmap_dir, name, empty, read_only)

    def _next_item(self) -> Any:
        item = next(self.data_iter, None)
        if item is None:
            raise ValueError(
                f"The data of {self.name!r} ran out: each variable takes one array for each of "
                f"its {self.replica_grouping.num_groups} groups."
            )
        if tuple(item.shape) != self._full_shape:
            raise ValueError(
                f"The data of {self.name!r} changed shape from {self._full_shape} "
                f"to {tuple(item.shape)}."
            )
        return item


class NamedVariableFactories(DotTree[VariableFactory]):
    """A tree of factories, which makes matching trees of tensors in sorted key order."""

    def init(
        self,
        prefix: Optional[str] = None,
        empty: bool = False,
        memmap_dir: Optional[str] = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """On-device variables named `prefix.key`."""
        return self._create(
            lambda key, factory: factory.create_tensor(
                _join(prefix, key), empty, memmap_dir, read_only_if_exists
            )
        )

    def init_remote(
        self,
        buffers: DotTree[popxl.RemoteBuffer],
        entry: int = 0,
        prefix: Optional[str] = None,
        empty: bool = False,
        memmap_dir: Optional[str] = None,
        read_only_if_exists: bool = False,
    ) -> NamedTensors:
        """Variables named `prefix.key`, each at `entry` of the buffer with the same key."""
        return self._create(
            lambda key, factory: factory.create_remote_tensor(
                buffers[key], entry, _join(prefix, key), empty, memmap_dir, read_only_if_exists
            )
        )

    def init_zero(self) -> NamedTensors:
        """Tensors, not variables, that are zeroed each time the graph runs."""
        return self._create(lambda key, f: ops.init(f.shape, f.dtype, key, "zero"))

    def init_undef(self) -> NamedTensors:
        """Tensors, not variables, with undefined contents."""
        return self._create(lambda key, f: ops.init(f.shape, f.dtype, key, "undef"))

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        groupings = {key: factory.replica_grouping for key, factory in self.to_dict().items()}
        return NamedReplicaGrouping.from_dict(groupings)

    def _create(self, make: Callable[[str, VariableFactory], popxl.Tensor]) -> NamedTensors:
        keys, factories = self.unpack()
        return NamedTensors.pack(keys, map(make, keys, factories))


def add_variable_input(
    name: str,
    data_iter: DataSource,
    dtype: Optional[popxl.dtype] = None,
    by_ref: bool = False,
    replica_grouping: Optional[popxl.ReplicaGrouping] = None,
) -> Tuple[popxl.Tensor, VariableFactory]:
    """Append an input to the current graph, and return it with the factory of its variables."""
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping)
    return factory.create_input(), factory


def add_replica_sharded_variable_input(
    name: str,
    data_iter: DataSource,
    dtype: Optional[popxl.dtype] = None,
    by_ref: bool = False,
    replica_grouping: Optional[popxl.ReplicaGrouping] = None,
    shard_over: Optional[int] = None,
) -> Tuple[popxl.Tensor, VariableFactory]:
    """Like `add_variable_input`, but the input is a flat shard, by default over the whole group."""
    if shard_over is None:
        shard_over = _or_all_replicas(replica_grouping).group_size
    factory = VariableFactory(data_iter, dtype, name, by_ref, replica_grouping, shard_over)
    return factory.create_input(), factory


def _shard_shape(
    shape: Tuple[int, ...], shard_over: int, grouping: popxl.ReplicaGrouping
) -> Tuple[int, ...]:
    if shard_over == 1:
        return shape
    size = math.prod(shape)
    if shard_over < 1 or size % shard_over or grouping.group_size % shard_over:
        raise ValueError(
            f"Cannot shard shape {shape} over {shard_over} replicas: that number must divide both "
            f"its {size} elements and the group size, {grouping.group_size}. To leave it whole, "
            "pass shard_over=1, or shard_over_dict=False to named_variable_buffers."
        )
    return (size // shard_over,)


def _iterate(source: DataSource, name: Optional[str]) -> Iterator[Any]:
    if not callable(source):
        if not isinstance(source, Iterable):
            raise ValueError(f"The data of {name!r} must be a callable or an iterable of arrays.")
        return iter(source)
    try:
        source()  # The SDK discards a trial call, which seeded programs can observe.
    except Exception as error:
        raise ValueError(f"Calling the data of {name!r} with no arguments failed.") from error
    return (source() for _ in itertools.count())


def _is_broadcast(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.size > 0 and not any(item.strides)


def _join(*parts: Optional[str]) -> str:
    return ".".join(part for part in parts if part)
