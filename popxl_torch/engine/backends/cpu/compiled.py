"""Builds a C kernel when it is first needed. Without a compiler, callers do without it."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Callable, Iterator, List, Optional, Sequence, Tuple, Union

import torch

# With -nostdlib a kernel uses the OpenMP threads that PyTorch has loaded, not a second pool.
_FLAGS = ["-O2", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-shared", "-fPIC", "-nostdlib"]

_PLAIN = {int, bool, bytes, type(None)}
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}  # as vectors.h numbers them

Call = Tuple[Any, Sequence[Any]]
_recorder: ContextVar[Optional[List[Call]]] = ContextVar("recorder", default=None)


@functools.lru_cache(maxsize=None)
def kernel(file: str, name: Optional[str] = None) -> Optional[Callable[..., int]]:
    """A function of `file`.c, by default its namesake. Its last argument is the thread count.

    The others are given as integers, or as tensors, bytes or None for pointers.
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    try:
        function = _library(Path(__file__).with_name(f"{file}.c"))[name or file]
    except (OSError, subprocess.CalledProcessError):
        return None

    def call(*arguments: Union[torch.Tensor, int, bytes, None]) -> int:
        if function.argtypes is None:  # An integer is passed just as a pointer is.
            function.argtypes = [ctypes.c_void_p] * (len(arguments) + 1)
        calls = _recorder.get()
        if calls is not None:
            calls.append((function, arguments))
        return function(*_plain(arguments))

    return call


@contextmanager
def recording(calls: List[Call]) -> Iterator[None]:
    """Appends each call of a kernel that this thread makes."""
    earlier = _recorder.set(calls)
    try:
        yield
    finally:
        _recorder.reset(earlier)


def words(function: Any, arguments: Sequence[Any]) -> List[int]:
    """A call without bytes, as the function's address and then its arguments."""
    return [
        word or 0 for word in (ctypes.cast(function, ctypes.c_void_p).value, *_plain(arguments))
    ]


def _plain(arguments: Sequence[Any]) -> List[Any]:
    plain = [a if type(a) in _PLAIN else a.data_ptr() for a in arguments]
    return [*plain, torch.get_num_threads()]


def _library(source: Path) -> Any:
    """From the user's cache if it can be kept there, since building takes a second."""
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    texts = [
        source.read_bytes(),
        source.with_name("vectors.h").read_bytes(),
        repr(command).encode(),
    ]
    digest = hashlib.sha256(b"".join(texts)).hexdigest()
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
