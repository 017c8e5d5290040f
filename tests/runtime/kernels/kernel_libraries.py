"""The C library for each instruction set and compiler: natively, or emulated."""

import ctypes
import functools
import os
import shlex
import shutil
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from popxl_torch.engine.backends.cpu import build, cpu_backend, packing
from popxl_torch.engine.backends.cpu.library import Library
from popxl_torch.engine.backends.cpu.processor import Processor

X86 = ["avx2", "avx512", "avx512_vnni"]  # The last differs only in quantised products.
_CROSS_COMPILER, _EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


def require(is_installed, what):
    if not is_installed:
        assert os.environ.get("CI") != "true", f".ci/run installs {what}"
        pytest.skip(f"needs {what}")


def _require_processor(instruction_set):
    if instruction_set not in build.instruction_sets():
        pytest.skip(f"this processor lacks {instruction_set}")


@functools.lru_cache(maxsize=None)
def native_library(instruction_set):
    """A build that fails is an error here. Only the processor can cause a skip."""
    _require_processor(instruction_set)
    return build.load(instruction_set)


def fastest_instruction_set():
    return next(iter(build.instruction_sets()), None) or pytest.skip("no header suits this CPU")


def built_with(flags, instruction_set, folder):
    """The flags come last, so that they override the build's own."""
    compiler = ["sh", "-c", f'exec cc "$@" {shlex.join(flags)}', "cc"]
    return Library(ctypes.CDLL(str(build.build(compiler, instruction_set, folder))))


def clang_library():
    require(shutil.which("clang"), "clang")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "clang")
        return build.load(fastest_instruction_set())


@contextmanager
def emulated_avx512(folder):
    """With VNNI and bfloat16, through SIMDe's headers, in instructions no newer than AVX2."""
    _require_processor("avx2")
    require(Path("/usr/include/simde").exists(), "libsimde-dev")
    flags = ["-O0", "-mno-avx512f", f"-I{Path(__file__).with_name('simde_avx512')}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packing, "cpuinfo_words", lambda: {"avx512_vnni", "avx512_bf16"})
        yield built_with(flags, "avx512_vnni", folder)


def kernels_of(library, op):
    """All that can run here, best first, whether or not this processor prefers them."""
    return [kernel for kernel in cpu_backend(Processor(), library).kernels if kernel.op is op]


def function_of(instruction_set, op):
    """The op's first C kernel, or without an instruction set its plain form."""
    return kernels_of(native_library(instruction_set), op)[0].run if instruction_set else op.run


class _EmulatedLibrary(Library):
    """Sends each call, with its tensors' memory, to remote_calls.c."""

    def call(self, name, *arguments):
        memories, words = {}, [(-1, torch.get_num_threads())]
        for argument in arguments:
            if torch.is_tensor(argument):
                storage = argument.untyped_storage()
                start = storage.data_ptr()
                memories[start] = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                words.append((list(memories).index(start), argument.data_ptr() - start))
            else:
                words.append((-1, argument or 0))
        requests, replies = self._functions.stdin, self._functions.stdout
        requests.write(struct.pack("32sqq", name.encode(), len(memories), len(words)))
        for memory in memories.values():
            requests.write(struct.pack("q", len(memory)) + memory.tobytes())
        requests.write(b"".join(struct.pack("qq", *word) for word in words))
        requests.flush()
        (status,) = struct.unpack("q", replies.read(8))
        for memory in memories.values():
            replies.readinto(memory)
        return status


@contextmanager
def emulated_neon(folder):
    for program in (_CROSS_COMPILER, _EMULATOR):
        require(shutil.which(program), program)
    library, server = build.build([_CROSS_COMPILER], "neon", folder), folder / "remote_calls"
    source = Path(__file__).with_name("remote_calls.c")
    linked = ["-Wl,--no-as-needed", "-lgomp", "-lm"]  # as PyTorch has, when it loads the kernels
    subprocess.run([_CROSS_COMPILER, source, "-o", server, *linked], check=True)
    command = [_EMULATOR, "-L", "/usr/aarch64-linux-gnu", server, library]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield _EmulatedLibrary(process)
