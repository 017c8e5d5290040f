"""Packed weights give the products, and the weights, of plain ones."""

import pytest
import torch

from popxl_torch.engine.kernels import matmul, packing


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pack", [packing.pack, packing.PanelWeight])
@pytest.mark.parametrize("rows", [1, 2, 5, 40])
@pytest.mark.parametrize("depth, width", [(7, 64), (33, 130), (5000, 200)])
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
