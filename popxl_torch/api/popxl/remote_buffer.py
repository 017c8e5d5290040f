"""Memory off the chip, in which each replica has its own slots."""

from dataclasses import replace
from typing import Any, Iterable, Optional

from popxl_torch.engine.ir.graph import Shape
from popxl_torch.engine.ir.state import Buffer

from . import dtypes
from .context import get_ir
from .tensor import Tensor, _as_shape, _as_spec


class RemoteBuffer:
    def __init__(
        self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int
    ) -> None:
        self._ir = get_ir()
        self._id = next(self._ir._buffer_ids)
        self._core = Buffer(_as_spec(tensor_shape, tensor_dtype))
        self._shards: Optional[int] = None
        self.entries = entries

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        self.entries = entries
        self._core.spec = _as_spec(tensor_shape, tensor_dtype, self.meta_shape)

    @property
    def remote_buffer_id(self) -> int:
        return self._id

    @property
    def tensor_shape(self) -> Shape:
        return self._core.spec.shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        return self._core.spec.dtype

    @property
    def entries(self) -> int:
        return self._core.entries

    @entries.setter
    def entries(self, entries: int) -> None:
        self._ir._require_open()
        if entries < 1:
            raise ValueError(f"A remote buffer needs at least 1 entry, not {entries}.")
        self._core.entries = entries

    @property
    def meta_shape(self) -> Shape:
        return self._core.spec.meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Optional[Iterable[int]]) -> None:
        self._core.spec = replace(self._core.spec, meta_shape=_as_shape(shape))

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        shapes = [t.shape] if num_shards == 1 else []
        if num_shards > 1 or self.meta_shape:
            shapes.append((-(-t.nelms // num_shards),))
        if self.tensor_shape not in shapes or t.dtype is not self.tensor_dtype:
            raise ValueError(f"{t!r} does not fit a remote buffer of {self._core.spec}.")


def _own_buffer(buffer: Any) -> Buffer:
    """The engine's buffer, if the current Ir may use it."""
    if not isinstance(buffer, RemoteBuffer):
        raise TypeError(f"Expected a buffer from popxl.remote_buffer, not {buffer!r}.")
    if buffer._ir is not get_ir():
        raise ValueError("This remote buffer belongs to another Ir. Make one for each Ir.")
    return buffer._core


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
