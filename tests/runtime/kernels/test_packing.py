"""Packed weights give the products, and the weights, of plain ones."""

import shutil

import pytest
import torch

from popxl_torch.engine.kernels import compiled, matmul, packing


def compiled_panels(weight):
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not shutil.which("gcc"):
        pytest.skip("the kernel needs AVX2 and a C compiler")
    return packing.CompiledPanelWeight(weight)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_weights_are_packed_without_a_working_compiler(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(compiled, "panel_kernel", compiled.panel_kernel.__wrapped__)
    x, weight = torch.ones(1, 300).half(), torch.eye(300).half()
    packed = packing.pack(weight)
    assert type(packed) is packing.PanelWeight
    assert torch.equal(packed.multiply(x, None), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pack", [packing.pack, packing.PanelWeight, compiled_panels])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 40])
@pytest.mark.parametrize("depth, width", [(3, 5), (7, 64), (33, 130), (5000, 200)])
def test_packed_products(pack, dtype, rows, depth, width):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(s).to(dtype) for s in ((rows, depth), (depth, width), (width,)))
    packed = pack(weight)
    assert torch.equal(packed.unpack(), weight)
    exact = x.double() @ weight.double()
    tolerance = max(torch.finfo(dtype).eps, 1e-5) * exact.abs().max().item()
    for given, expected in ((None, exact), (bias, exact + bias)):
        product = packed.multiply(x, given)
        assert product.dtype == dtype
        torch.testing.assert_close(product.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products_of_transposed_operands(onednn, dtype, monkeypatch):
    monkeypatch.setattr(
        matmul, "prefers_onednn", lambda: onednn and matmul.has_onednn(torch.float32)
    )
    torch.manual_seed(0)
    a, b, total = torch.randn(9, 5).to(dtype).T, torch.randn(7, 9).to(dtype).T, torch.randn(5, 7)
    exact = (a.double() @ b.double()).float()
    torch.testing.assert_close(matmul.matmul(a, b, None, torch.float32), exact)
    expected, tolerance = (
        total + exact,
        max(torch.finfo(dtype).eps, 1e-6) * exact.abs().max().item(),
    )
    torch.testing.assert_close(matmul.add_product(total, a, b), expected, atol=tolerance, rtol=0)
