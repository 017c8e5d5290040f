"""Builds a C kernel when it is first needed. Without a compiler, callers do without it."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, Optional, Union

import torch

# With -nostdlib a kernel uses the OpenMP threads that PyTorch has loaded, not a second pool.
_FLAGS = ["-O2", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-shared", "-fPIC", "-nostdlib"]


@functools.lru_cache(maxsize=None)
def kernel(name: str) -> Optional[Callable[..., None]]:
    """The function `name` of `name`.c. It takes tensors and integers, and gets the thread count."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_name(f"{name}.c"), Path(folder, f"{name}.so")
            command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, str(source), "-o"]
            subprocess.run([*command, str(library)], check=True, capture_output=True)
            function = ctypes.CDLL(str(library))[name]
    except (OSError, subprocess.CalledProcessError):
        return None

    def call(*arguments: Union[torch.Tensor, int]) -> None:
        words = (a if isinstance(a, int) else a.data_ptr() for a in arguments)
        function(*map(ctypes.c_int64, words), ctypes.c_int64(torch.get_num_threads()))

    return call
