"""Create variables: on the device, in remote buffers, or sharded across replicas."""

import math
from typing import Any, Iterable, Optional, Tuple

from popxl_torch.engine.ir import state
from popxl_torch.engine.ir.graph import ProgramError, Shape, Spec, Value
from popxl_torch.engine.ir.notices import user_location

from . import dtypes
from .context import _scoped, get_current_graph
from .remote_buffer import RemoteBuffer, _own_buffer
from .replica_grouping import ReplicaGrouping, _or_all_replicas
from .tensor import HostTensor, Tensor, Variable
from .utils import _snapshot


def variable(
    data: HostTensor,
    dtype: Optional[dtypes.dtype] = None,
    name: Optional[str] = None,
    downcast: bool = True,
    replica_grouping: Optional[ReplicaGrouping] = None,
    retrieval_mode: Optional[str] = None,
    log2_scale: Optional[int] = None,
    nan_on_overflow: Optional[bool] = None,
) -> Variable:
    """Create an on-device variable. With several groups, `data` has one row for each."""
    handle = _handle(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    handle._core.value = handle._value
    return _registered(handle)


def remote_variable(
    data: HostTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: Optional[dtypes.dtype] = None,
    name: Optional[str] = None,
    downcast: bool = True,
    replica_grouping: Optional[ReplicaGrouping] = None,
    retrieval_mode: Optional[str] = "one_per_group",
    log2_scale: Optional[int] = None,
    nan_on_overflow: Optional[bool] = None,
) -> Variable:
    """Create a handle through which the host reads and writes one entry of a buffer."""
    handle = _handle(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    is_row = _is_one_row_of(handle, remote_buffer.tensor_shape)
    if not is_row or handle.dtype is not remote_buffer.tensor_dtype:
        remote_buffer.validate_tensor_matches_buffer(handle)
    return _bound(handle, remote_buffer, offset, shards=1)


def remote_replica_sharded_variable(
    data: HostTensor,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: Optional[dtypes.dtype] = None,
    name: Optional[str] = None,
    downcast: bool = True,
    replica_grouping: Optional[ReplicaGrouping] = None,
    retrieval_mode: Optional[str] = "one_per_group",
    log2_scale: Optional[int] = None,
    nan_on_overflow: Optional[bool] = None,
) -> Variable:
    """Create a `remote_variable` of which each replica's entry holds only a flat shard."""
    handle = _handle(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    return _sharded(handle, remote_buffer, offset)


def replica_sharded_variable(
    data: HostTensor,
    dtype: Optional[dtypes.dtype] = None,
    name: Optional[str] = None,
    downcast: bool = True,
    replica_grouping: Optional[ReplicaGrouping] = None,
    shard_over: Optional[int] = None,
    retrieval_mode: Optional[str] = "one_per_group",
    log2_scale: Optional[int] = None,
    nan_on_overflow: Optional[bool] = None,
) -> Tuple[Variable, Tensor]:
    """Create a sharded variable. Return the host's handle, and this replica's shard."""
    handle = _handle(
        data, dtype, name, downcast, replica_grouping, retrieval_mode, log2_scale, nan_on_overflow
    )
    buffer = replica_sharded_buffer(
        handle.shape_on_host, handle.dtype, replica_grouping, shard_over
    )
    _sharded(handle, buffer, 0)
    handle._core.value = Value(handle._value.graph, buffer._core.spec, f"{handle.name}_shard")
    return handle, Tensor(handle._core.value)


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: Optional[ReplicaGrouping] = None,
    shard_over: Optional[int] = None,
    entries: int = 1,
) -> RemoteBuffer:
    """Create a buffer for shards. `shape` is the host's, with any group axis."""
    grouping = _or_all_replicas(replica_grouping)
    shards = shard_over or grouping.group_size
    if grouping.group_size % shards:
        raise ValueError(f"shard_over={shards} must divide the group size, {grouping.group_size}.")
    whole = _without_group_axis(tuple(shape), grouping)
    buffer = RemoteBuffer((-(-math.prod(whole) // shards),), dtype, entries)
    buffer.meta_shape, buffer._shards = whole, shards
    return buffer


def _handle(
    data: HostTensor,
    dtype: Optional[dtypes.dtype],
    name: Optional[str],
    downcast: bool,
    grouping: Optional[ReplicaGrouping],
    retrieval_mode: Optional[str],
    log2_scale: Any,
    nan_on_overflow: Any,
) -> Variable:
    graph = get_current_graph()
    graph.ir._require_open()
    if graph is not graph.main_graph:
        raise ValueError("Variables are made in the main graph. Give a subgraph an input instead.")
    if retrieval_mode not in (None, "one_per_group", "all_replicas"):
        raise ValueError(
            f"retrieval_mode is one_per_group or all_replicas, not {retrieval_mode!r}."
        )
    grouping = _or_all_replicas(grouping)
    array = _snapshot(data, dtype, downcast, log2_scale=log2_scale, nan_on_overflow=nan_on_overflow)
    spec = Spec(_without_group_axis(array.shape, grouping), dtype or dtypes.dtype.as_dtype(array))
    core = state.Variable(spec.shape, state.Buffer(spec), 0, grouping._core, user_location())
    value = Value(graph._core, spec, _scoped(name))
    return Variable(value, core, array, grouping, retrieval_mode or "one_per_group")


def _without_group_axis(shape: Shape, grouping: ReplicaGrouping) -> Shape:
    if grouping.num_groups == 1:
        return shape
    if shape[:1] != (grouping.num_groups,):
        raise ProgramError(
            f"Data of shape {shape} needs a leading axis of {grouping.num_groups}, with a row "
            "for each group. Stack the groups' data."
        )
    return shape[1:]


def _is_one_row_of(handle: Variable, shape: Shape) -> bool:
    """Return whether the host's shape is `shape` behind a group axis of size 1."""
    return handle.shape_on_host == (1, *shape)


def _sharded(handle: Variable, buffer: RemoteBuffer, offset: int) -> Variable:
    if handle.ir.replication_factor == 1:
        raise ValueError(
            "A variable cannot be sharded over a single replica. Use variable or remote_variable."
        )
    whole = buffer.meta_shape or handle.shape
    if whole != handle.shape and not _is_one_row_of(handle, whole):
        raise ValueError(f"The buffer holds slices of {whole}, not of {handle.shape}.")
    size = handle.replica_grouping.group_size
    for shards in [buffer._shards] if buffer._shards else range(size, 0, -1):
        fits = buffer.tensor_shape == (-(-handle.nelms // shards),) and not size % shards
        if fits and buffer.tensor_dtype is handle.dtype:
            buffer.meta_shape = whole
            return _bound(handle, buffer, offset, shards)
    raise ValueError(f"{size} replicas cannot hold {handle!r} in slices of {buffer._core.spec}.")


def _bound(handle: Variable, buffer: RemoteBuffer, offset: int, shards: int) -> Variable:
    if isinstance(offset, Tensor):
        raise TypeError(f"A variable lies at a fixed offset, so give an int, not {offset!r}.")
    core = handle._core
    core.buffer, core.entry, core.shards = _own_buffer(buffer), offset, shards
    return _registered(handle)


def _registered(handle: Variable) -> Variable:
    handle.ir._variables.append(handle)
    return handle
