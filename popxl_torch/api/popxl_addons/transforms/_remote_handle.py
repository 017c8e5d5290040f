"""Where each step of a serialised loop finds its entry of a remote buffer."""

import dataclasses
import weakref
from typing import Any, Callable, MutableMapping, Optional, Tuple, Union

import popxl
from popxl import ops
from popxl_addons.remote import create_remote_buffer
from popxl_addons.rts import gather_replica_sharded_tensor

#: The groups over which `batch_serial_buffer` sharded its buffers.
_shard_groups: MutableMapping[popxl.RemoteBuffer, Tuple[int, ...]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class RemoteHandle:
    """A buffer seen as rows, each with one entry for each step.

    `row_offset` is added to the loop's row, or is a function of that tensor. With None, every row
    shares the first. With a `shard_group`, each of its members keeps a slice of their common value.
    """

    buffer: popxl.RemoteBuffer
    row_offset: Union[int, Callable[[popxl.Tensor], popxl.Tensor], None] = 0
    shard_group: Optional[popxl.ReplicaGrouping] = None


def batch_serial_buffer(
    t: popxl.Tensor,
    steps: int = 1,
    rows: int = 1,
    shard_group: Optional[popxl.ReplicaGrouping] = None,
) -> popxl.RemoteBuffer:
    """Create a buffer with an entry like `t` for every step of every row."""
    shard_over = 1 if shard_group is None else shard_group.group_size
    buffer = create_remote_buffer(t.spec, steps * rows, shard_group, shard_over)
    if shard_group is not None and shard_over > 1:
        _shard_groups[buffer] = tuple(shard_group.assignment)
    return buffer


def as_handle(value: Any) -> RemoteHandle:
    if isinstance(value, RemoteHandle):
        return value
    if isinstance(value, tuple) and len(value) in (2, 3):
        return RemoteHandle(*value)
    raise ValueError(
        f"Expected a RemoteHandle or (buffer, row_offset[, shard_group]), not {value!r}."
    )


def check_shard_group(handle: RemoteHandle, t: popxl.Tensor) -> None:
    """Raise if the handle would shard or gather `t` differently from its buffer."""
    buffer, group = handle.buffer, handle.shard_group
    if group is None or group.group_size == 1:
        fits = bool(t.meta_shape) or not buffer.meta_shape
    else:
        assignment = tuple(group.assignment)
        is_slice = buffer.tensor_shape == (-(-t.nelms // group.group_size),)
        fits = is_slice and _shard_groups.get(buffer, assignment) == assignment
    if not fits:
        raise ValueError(
            f"The handle for {t.id} has the shard group {group}, which is not its buffer's. It is "
            "not inferred: write RemoteHandle(buffer, row_offset, shard_group) with the "
            "shard_group that batch_serial_buffer was given."
        )


def reserve(handle: RemoteHandle, steps: int, rows: int) -> None:
    """Grow the buffer to hold every entry that the loop can reach."""
    if handle.row_offset is None:
        rows = 1
    elif not callable(handle.row_offset):
        rows += handle.row_offset
    handle.buffer.entries = max(handle.buffer.entries, rows * steps)


@dataclasses.dataclass
class Cursor:
    """A loop's position. A loop of one step has no counter, which keeps its offsets plain."""

    row: popxl.Tensor
    steps: int
    step: Optional[popxl.Tensor] = None

    def load(self, handle: RemoteHandle, name: str) -> popxl.Tensor:
        t = ops.remote_load(handle.buffer, self._entry(handle), name)
        if _is_sharded(handle):
            t = gather_replica_sharded_tensor(t, replica_group=handle.shard_group)
        return t

    def store(self, handle: RemoteHandle, t: popxl.Tensor) -> None:
        if _is_sharded(handle):
            t = ops.collectives.replica_sharded_slice(t, handle.shard_group)
        ops.remote_store(handle.buffer, self._entry(handle), t)

    def _entry(self, handle: RemoteHandle) -> Union[int, popxl.Tensor]:
        offset = handle.row_offset
        if offset is None:
            return 0 if self.step is None else self.step
        row = self.row
        if callable(offset):
            row = offset(row)
        elif offset:
            row = row + offset
        return row if self.step is None else row * self.steps + self.step


def _is_sharded(handle: RemoteHandle) -> bool:
    return handle.shard_group is not None and handle.shard_group.group_size > 1
