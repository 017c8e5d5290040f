"""The C library for each instruction set: natively, or for NEON under an emulator."""

import functools
import os
import shutil
import struct
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from popxl_torch.engine.backends.cpu import build, cpu_backend
from popxl_torch.engine.backends.cpu.library import Library
from popxl_torch.engine.backends.cpu.processor import Processor

X86 = ["avx2", "avx512", "avx512_vnni"]  # The last differs only in quantised products.
_CROSS_COMPILER, _EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@functools.lru_cache(maxsize=None)
def native_library(instruction_set):
    """A build that fails is an error here. Only the processor can cause a skip."""
    if instruction_set not in build.instruction_sets():
        pytest.skip(f"this processor lacks {instruction_set}")
    return build.load(instruction_set)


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
    if not (shutil.which(_CROSS_COMPILER) and shutil.which(_EMULATOR)):
        assert os.environ.get("CI") != "true", ".ci/run installs these"
        pytest.skip(f"needs {_CROSS_COMPILER} and {_EMULATOR}")
    library, server = build.build([_CROSS_COMPILER], "neon", folder), folder / "remote_calls"
    source = Path(__file__).with_name("remote_calls.c")
    linked = ["-Wl,--no-as-needed", "-lgomp", "-lm"]  # as PyTorch has, when it loads the kernels
    subprocess.run([_CROSS_COMPILER, source, "-o", server, *linked], check=True)
    command = [_EMULATOR, "-L", "/usr/aarch64-linux-gnu", server, library]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield _EmulatedLibrary(process)
