"""Every kernel compiles for an A100 and an H100, with no spills. This needs Triton, but no GPU.

The launches are those of real programs on `meta`, so the strides and alignments are real too.
"""

import pkgutil
import re
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
import triton
from meta_trace import MetaTrace
from stepping import SETTINGS, random_batch
from triton.backends.compiler import GPUTarget

from podtune.device import Device
from podtune.programs.generation import GenerationProgram, Row
from podtune.programs.training import TrainingProgram
from popxl_torch.engine.backends.cuda import attention, jit, launch, quantized
from popxl_torch.engine.ops.quantized import GROUP, QUANTIZED_MATMUL

LEAST_SHARED_MEMORY = 99 * 1024  # for a program, on any GPU from sm_80 on
GPTJ_6B = transformers.GPTJConfig(n_layer=2)
LLAMA_8B = transformers.LlamaConfig(
    num_hidden_layers=2, num_key_value_heads=8, intermediate_size=14336, vocab_size=128256
)


class Driver:
    """All that Triton asks of a driver before it compiles."""

    def __init__(self, architecture):
        self.get_current_device = lambda: architecture
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", architecture, 32)


def run_programs():
    device = Device("meta", "bfloat16")
    for model, dropout, quantize, counts in (
        (GPTJ_6B, 0.1, "none", [1]),
        (LLAMA_8B, 0, "int4", [1] * 16),
    ):
        config = device.model_config(model.to_dict(), 1, dropout)
        sizes = {"micro_batch_size": 2, "sequence_length": 2048}
        with TrainingProgram(config, device, SETTINGS, seed=0, **sizes) as program:
            program.step(random_batch(0, rows=2, length=2048)[0], 1, 1e-4)
        config = device.model_config(model.to_dict(), 1, quantize=quantize)
        with GenerationProgram(config, device, slots=16, capacity=2048) as program:
            program.extend([Row(0, [n], 0, [1] * count) for n, count in enumerate(counts)])
            if quantize != "none":
                program.extend([Row(0, range(8), 0, [1] * 128)])
    run_other_sizes()


def run_other_sizes():
    """Single ops, since their whole programs would compile much else again."""
    attend(torch.float32, 12, 12, 64, is_t5_encoder=True)
    attend(torch.bfloat16, 32, 8, 128)  # Llama 3 8B
    attend(torch.float16, 12, 12, 64)  # GPT-2
    x, scales = (empty(torch.float16, *shape) for shape in ((16, 4096), (4096, 4096 // GROUP, 1)))
    codes = empty(torch.uint8, *scales.shape[:2], GROUP)
    for candidate in quantized.candidates():
        if candidate.kernel.op is QUANTIZED_MATMUL:
            candidate.kernel.run(x, codes, scales, scales)


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype, device="meta")


def attend(dtype, heads, key_heads, features, is_t5_encoder=False):
    q, k = (empty(dtype, 2, 512, count, features) for count in (heads, key_heads))
    segments = empty(torch.int32, 2, 512)
    bias = (empty(dtype, 32, heads), empty(torch.int32, 257)) if is_t5_encoder else ()
    scalars = torch.tensor(512), torch.tensor(1.0), torch.tensor([1, 2])
    kernels = [candidate.kernel.run for candidate in attention.candidates()]
    operands = q, k, k, segments, segments, *scalars, *bias
    attention.both_ways(*kernels, q, *operands, causal=not is_t5_encoder, rate=0.1)


@pytest.fixture(scope="module")
def launches():
    found = []
    with pytest.MonkeyPatch.context() as patch, MetaTrace():
        patch.setattr(launch, "trace", lambda *arguments: found.append(arguments))
        run_programs()
    return found


def test_the_programs_launch_every_kernel(launches):
    sources = "".join(file.read_text() for file in Path(launch.__file__).parent.glob("*.py"))
    modules = "|".join(module.name for module in pkgutil.iter_modules(jit.__path__))
    assert set(re.findall(rf'"((?:{modules})\.\w+)"', sources)) == {name for name, *_ in launches}


@pytest.mark.parametrize("architecture", [80, 90])
def test_they_compile_without_spills(architecture, launches, tmp_path, monkeypatch):
    monkeypatch.setattr(triton.runtime.driver, "_active", Driver(architecture))
    compiled = {
        launch.find(name).warmup(*launch.views(arguments), grid=grid, **constants): name
        for name, grid, arguments, constants in launches
    }
    for kernel, name in compiled.items():
        (tmp_path / "kernel").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel"]
        usage = subprocess.check_output(command, text=True)
        assert re.findall(r"(?:STACK|LOCAL):(\d+)", usage) == ["0", "0"], (name, usage)
        assert kernel.metadata.shared <= LEAST_SHARED_MEMORY, name
        multiplies = name.startswith("attention") or name in ("cache.attend", "quantized.multiply")
        assert ("mma" in kernel.asm["ptx"]) == multiplies, f"{name} and the tensor cores"
