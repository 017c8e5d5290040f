"""Which kernel each kind of processor gets, as the profile reports it."""

import numpy as np
import popxl
import popxl_addons as addons
import pytest
from kernel_libraries import native_library
from popxl import ops

import popxl_torch
from popxl_torch.engine.backends.cpu import cpu_backend
from popxl_torch.engine.backends.cpu.processor import Processor
from popxl_torch.engine.runtime import executable
from popxl_torch.fast import Device, bfloat16

PROCESSORS = {
    "Zen 3": (Processor(amd=True), "avx2"),
    "Zen 4": (Processor(avx512=True, bfloat16=True, amd=True), "avx512_vnni"),
    "Haswell": (Processor(), "avx2"),
    "Skylake": (Processor(avx512=True), "avx512"),
    "Sapphire Rapids": (Processor(avx512=True, bfloat16=True, amx=True), "avx512_vnni"),
}


def kernels_for(device, build):
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        addons.host_store(build())
    with popxl.Session(ir, device) as session, popxl_torch.profile() as profile:
        session.run()
    return dict(key.split(": ") for key in profile.by_kernel)


def ones(*shape, dtype=popxl.float32):
    return popxl.variable(np.ones(shape, np.float32), dtype)


def product(m, k, n, dtype=popxl.float32):
    return lambda: ones(m, k, dtype=dtype) @ ones(k, n, dtype=dtype)


def adapter_gradient():
    total = ones(512, 8)
    return ops.var_updates.accumulate_(total, ones(512, 512).T @ ones(512, 8))


@pytest.mark.parametrize("index, name", list(enumerate(PROCESSORS)))
@pytest.mark.parametrize(
    "op, build, expected",
    [
        ("matmul", product(256, 256, 256), "blocked onednn plain onednn onednn"),
        ("matmul", product(512, 512, 8), "thin onednn plain onednn onednn"),
        ("matmul", product(256, 256, 256, bfloat16), "blocked bfloat16 plain onednn bfloat16"),
        ("matmul_into", adapter_gradient, "thin_transposed onednn torch_transposed onednn onednn"),
        ("packed_matmul", product(1, 64, 64), "panels panels panels panels panels"),
        ("packed_matmul", product(1, 64, 64, bfloat16), "panels panels panels panels onednn"),
    ],
)
def test_each_processor_gets_its_fastest_product(op, build, expected, index, name, monkeypatch):
    processor, instruction_set = PROCESSORS[name]
    backend = cpu_backend(processor, native_library(instruction_set))
    monkeypatch.setattr(executable, "default_backend", lambda: backend)
    assert kernels_for(Device("cpu"), build)[op] == expected.split()[index]


def test_strict_mode_runs_only_plain_forms():
    def build():
        seed = popxl.constant([1, 2], popxl.uint32)
        return ops.dropout(ops.gelu(product(1, 64, 64)()), seed, 0.5)

    assert set(kernels_for("ipu_model", build).values()) == {"plain"}
    assert kernels_for(Device("cpu"), build)["dropout"] != "plain"
