"""Loads and stores, on streams and on remote buffers."""

import math
from typing import Iterable, Optional, Union

from popxl_torch.engine.ir import state
from popxl_torch.engine.ops import control
from popxl_torch.engine.ops.updates import ASSIGN

from ..context import get_ir
from ..remote_buffer import RemoteBuffer, _own_buffer
from ..streams import DeviceToHostStream, HostToDeviceStream, Stream
from ..tensor import Tensor, _as_tensor, _local_value
from ._record import apply, apply_many, overwrite, renamed


def _own(stream: Stream) -> state.Stream:
    if stream._core not in get_ir()._streams:
        raise ValueError(f"{stream!r} belongs to another Ir.")
    return stream._core


def host_load(h2d_stream: HostToDeviceStream, name: Optional[str] = None) -> Tensor:
    if not isinstance(h2d_stream, HostToDeviceStream):
        raise TypeError(f"host_load needs a host-to-device stream, not {h2d_stream!r}.")
    return renamed(apply(control.HOST_LOAD, stream=_own(h2d_stream)), name)


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    if not isinstance(d2h_stream, DeviceToHostStream):
        raise TypeError(f"host_store needs a device-to-host stream, not {d2h_stream!r}.")
    if (_local_value(t).shape, t.dtype) != (d2h_stream.shape, d2h_stream.dtype):
        raise ValueError(f"{t!r} does not fit {d2h_stream!r}. Streams convert nothing.")
    apply_many(control.HOST_STORE, t, stream=_own(d2h_stream))


def _offset(offset: Union[int, Tensor]) -> Tensor:
    tensor = _as_tensor(offset)
    if tensor.nelms != 1 or not tensor.dtype.is_int:
        raise ValueError(f"An offset is one integer, unlike {tensor!r}.")
    return tensor


def _require_fit(buffer: RemoteBuffer, t: Tensor) -> None:
    spec = _own_buffer(buffer).spec
    if (_local_value(t).shape, t.dtype) != (spec.shape, spec.dtype):
        raise ValueError(f"{t!r} does not fit a remote buffer of {spec}.")


def remote_load(
    remote_buffer: RemoteBuffer, offset: Union[int, Tensor], name: Optional[str] = None
) -> Tensor:
    buffer = _own_buffer(remote_buffer)
    return renamed(apply(control.REMOTE_LOAD, _offset(offset), buffer=buffer), name)


def remote_load_(remote_buffer: RemoteBuffer, offset: Union[int, Tensor], t: Tensor) -> Tensor:
    _require_fit(remote_buffer, t)
    loaded = remote_load(remote_buffer, offset)
    result = overwrite(ASSIGN, t, loaded)
    result._value.spec = loaded._value.spec  # it takes the buffer's meta_shape
    return result


def remote_store(remote_buffer: RemoteBuffer, offset: Union[int, Tensor], t: Tensor) -> None:
    _require_fit(remote_buffer, t)
    apply_many(control.REMOTE_STORE, _offset(offset), t, buffer=remote_buffer._core)


def multiply_tuple(tup: Iterable[int]) -> int:
    return math.prod(tup)
