"""Transfers that make their own streams."""

from typing import Any, Tuple

import numpy as np
import popxl
from popxl import ops
from popxl.utils import to_numpy


def host_load(
    t: Any, dtype: popxl.dtype, name: str
) -> Tuple[np.ndarray, popxl.HostToDeviceStream, popxl.Tensor]:
    """Load from a new stream shaped like the array `t`; return its data, stream and tensor."""
    data = to_numpy(t, dtype)
    stream = popxl.h2d_stream(data.shape, dtype, f"{name}_stream")
    return data, stream, ops.host_load(stream, name)


def host_store(t: popxl.Tensor) -> popxl.DeviceToHostStream:
    """Store a tensor to a new stream, and return the stream."""
    stream = popxl.d2h_stream(t.shape, t.dtype, f"{t.name}_stream")
    ops.host_store(stream, t)
    return stream
