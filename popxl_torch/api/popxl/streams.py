"""Transfers between the host and the device."""

from typing import Iterable, Optional

from popxl_torch.engine.ir import state
from popxl_torch.engine.ir.graph import Shape

from . import dtypes
from .context import _scoped, get_ir
from .tensor import TensorSpec, _as_spec


class Stream:
    """Made by `h2d_stream` and `d2h_stream`."""

    def __init__(self, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> None:
        ir = get_ir()
        ir._require_open()
        name = _scoped(name)
        while name in ir._stream_names:
            name += f"__t{len(ir._streams)}"
        ir._stream_names.add(name)
        self._core = state.Stream(_as_spec(shape, dtype), name)
        ir._streams[self._core] = self

    @property
    def shape(self) -> Shape:
        return self._core.spec.shape

    @property
    def dtype(self) -> dtypes.dtype:
        return self._core.spec.dtype

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    @property
    def tensor_id(self) -> str:
        return self._core.name

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self._core.spec}]"


class HostToDeviceStream(Stream):
    pass


class DeviceToHostStream(Stream):
    pass


def h2d_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: Optional[str] = None
) -> HostToDeviceStream:
    return HostToDeviceStream(shape, dtype, name or "h2d_stream")


def d2h_stream(
    shape: Iterable[int], dtype: dtypes.dtype, name: Optional[str] = None
) -> DeviceToHostStream:
    return DeviceToHostStream(shape, dtype, name or "d2h_stream")
