"""Compile the C kernels for this processor, and keep the library in the user's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import List, Optional

import torch

from . import trial
from .library import Library
from .processor import cpuinfo_words

_FOLDER = Path(__file__).parent
_FLAGS = ["-O2", "-fopenmp", "-fPIC", "-ffp-contract=fast", "-fno-math-errno"]
_X86 = ["-mavx2", "-mfma", "-mf16c"]
_AVX512 = [*_X86, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
#: The header and the flags of each.
_INSTRUCTION_SETS = {
    "avx512_vnni": ("avx512.h", [*_AVX512, "-mavx512vnni"]),
    "avx512": ("avx512.h", _AVX512),
    "avx2": ("avx2.h", _X86),
    "neon": ("neon.h", ["-mno-outline-atomics"]),  # which would need libgcc
}


class KernelBuildWarning(RuntimeWarning):
    """The C kernels are missing, so PyTorch does their work."""


def instruction_sets() -> List[str]:
    """Return those that this processor has, fastest first."""
    if platform.machine() in ("aarch64", "arm64"):
        return ["neon"]
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return ["avx512_vnni"] * ("avx512_vnni" in cpuinfo_words()) + ["avx512", "avx2"]
    return ["avx2"] if capability == "AVX2" else []


@functools.lru_cache(maxsize=None)
def default_library() -> Optional[Library]:
    """Return the library for the fastest instruction set, or warn once and return None."""
    try:
        if instruction_sets():
            return load(instruction_sets()[0])
        reason = "They need AVX2 or NEON, which this processor lacks."
    except subprocess.CalledProcessError as error:
        lines = error.stderr.strip().splitlines() or [f"exit status {error.returncode}"]
        reason = f"{error.cmd[0]} failed: {next((s for s in lines if 'error' in s), lines[0])}"
    except trial.TrialError as error:
        reason = f"Name another compiler in CC, since with this one {error}."
    except (OSError, ValueError) as error:
        reason = f"Install a C compiler with OpenMP, or name one in CC: {error}"
    warnings.warn(
        f"popxl_torch cannot build its C kernels, so it uses slower PyTorch code. {reason}",
        KernelBuildWarning,
        stacklevel=1,
    )
    return None


def load(instruction_set: str) -> Library:
    """Load the library from the cache if it can be kept there, since building takes seconds."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    recipe = [*compiler, *_flags(instruction_set)]
    sources = [path.read_bytes() for path in sorted(_FOLDER.rglob("*.[ch]"))]
    stem = f"{instruction_set}-{_digest(b''.join([repr(recipe).encode(), *sources]))}"

    def name(library: Path) -> str:
        """The name holds a checksum, since loading a damaged library can crash the process."""
        return f"{stem}-{_digest(library.read_bytes())}.so"

    def checked(folder: str) -> Path:
        built = build(compiler, instruction_set, Path(folder))
        trial.check(Library(ctypes.CDLL(str(built))))
        return built

    # No home (a KeyError in Python 3.8), or none in which a library can be written and run.
    with suppress(OSError, RuntimeError, KeyError):
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "popxl_torch")
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = next((each for each in cache.glob(f"{stem}-*") if each.name == name(each)), None)
        if path is None:
            with tempfile.TemporaryDirectory(dir=cache) as folder:
                built = checked(folder)
                path = built.replace(cache / name(built))
        return Library(ctypes.CDLL(str(path)))
    with tempfile.TemporaryDirectory() as folder:
        return Library(ctypes.CDLL(str(checked(folder))))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _flags(instruction_set: str) -> List[str]:
    header, own = _INSTRUCTION_SETS[instruction_set]
    return [*_FLAGS, *own, f'-DSIMD_HEADER="simd/{header}"']


def build(compiler: List[str], instruction_set: str, folder: Path) -> Path:
    """Compile all sources into a shared library in `folder`, and return its path."""
    flags = _flags(instruction_set)

    def make(name: str, *arguments: str) -> str:
        command = [*compiler, *arguments, "-o", str(folder / name)]
        subprocess.run(command, check=True, capture_output=True, errors="replace")
        return command[-1]

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sources = sorted(_FOLDER.glob("*.c"))
        objects = list(pool.map(lambda c: make(f"{c.stem}.o", *flags, "-c", str(c)), sources))
    # With -nostdlib the kernels use the OpenMP threads that PyTorch has loaded, not a second pool.
    return Path(make("kernels.so", "-shared", "-nostdlib", *objects))
