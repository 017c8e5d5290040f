"""The list of kernels for a processor and a library."""

import functools
from typing import Optional

from .. import adamw
from ..protocol import Backend
from . import attention, cache, matmul, packing, rows, small
from .capture import Replay
from .library import Library
from .processor import Processor


def cpu_backend(processor: Processor, library: Optional[Library]) -> Backend:
    """List every kernel that can run here. `processor` only decides which of them pay."""
    kernels = [
        *matmul.kernels(processor, library),
        *packing.kernels(processor, library),
        *rows.head_kernels(processor, library),
        *adamw.kernels(),
    ]
    if library is None:
        return Backend(kernels)
    for module in (attention, cache, rows, small):
        kernels += module.kernels(library)
    return Backend(kernels, functools.partial(Replay, library))
