"""Builds the one C kernel when it is first needed. Without a compiler, callers do without it."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Callable, Optional

import torch

#: The weights' types, numbered as in the source.
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_SOURCE = Path(__file__).with_name("panels.c")
# With -nostdlib the kernel uses the OpenMP threads that PyTorch has loaded, not a second pool.
_FLAGS = ["-O2", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-shared", "-fPIC", "-nostdlib"]


@functools.lru_cache(maxsize=None)
def panel_kernel() -> Optional[Callable[..., None]]:
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = os.path.join(folder, "panels.so")
            compiler = shlex.split(os.environ.get("CC") or "cc")
            command = [*compiler, *_FLAGS, str(_SOURCE), "-o", library]
            subprocess.run(command, check=True, stdin=subprocess.DEVNULL, capture_output=True)
            kernel = ctypes.CDLL(library).multiply
    except (OSError, subprocess.CalledProcessError):
        return None
    kernel.argtypes, kernel.restype = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 5, None
    return kernel
