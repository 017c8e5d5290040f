"""Builds a C kernel when it is first needed. Without a compiler, callers do without it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Callable, List, Optional, Union

import torch

# With -nostdlib a kernel uses the OpenMP threads that PyTorch has loaded, not a second pool.
_FLAGS = ["-O2", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-shared", "-fPIC", "-nostdlib"]


@functools.lru_cache(maxsize=None)
def kernel(name: str) -> Optional[Callable[..., None]]:
    """The function `name` of `name`.c. It takes tensors and integers, and gets the thread count."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        function = _library(Path(__file__).with_name(f"{name}.c"))[name]
    except (OSError, subprocess.CalledProcessError):
        return None
    function.argtypes, function.restype = None, None

    def call(*arguments: Union[torch.Tensor, int]) -> None:
        if function.argtypes is None:
            function.argtypes = [ctypes.c_int64] * (len(arguments) + 1)
        words = [a if isinstance(a, int) else a.data_ptr() for a in arguments]
        function(*words, torch.get_num_threads())

    return call


def _library(source: Path) -> Any:
    """From the user's cache if it can be kept there, since building takes a second."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    digest = hashlib.sha256(source.read_bytes() + " ".join(command).encode()).hexdigest()
    with suppress(OSError, RuntimeError):  # no home, none that can be written, or a damaged file
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "popxl_torch")
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        library = cache / f"{source.stem}-{digest[:16]}.so"
        if not library.exists():
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                _build(command, source, folder).replace(library)
        return ctypes.CDLL(str(library))
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(str(_build(command, source, folder)))


def _build(command: List[str], source: Path, folder: str) -> Path:
    library = Path(folder, f"{source.stem}.so")
    subprocess.run([*command, str(source), "-o", str(library)], check=True, capture_output=True)
    with library.open("rb") as file:  # Loading one that a power cut has truncated would crash.
        os.fsync(file.fileno())
    return library
