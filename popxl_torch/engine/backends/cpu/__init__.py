"""The CPU's kernels: our own in C, and PyTorch's private ops where they are faster."""

from ..protocol import Backend
from .backend import cpu_backend
from .build import default_library
from .processor import this_processor


def default_backend() -> Backend:
    return cpu_backend(this_processor(), default_library())
