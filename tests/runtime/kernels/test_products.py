"""Every route to a matrix product gives that of plain PyTorch."""

import functools
import shutil
from pathlib import Path

import pytest
import torch

from popxl_torch.engine.backends.cpu import compiled, matmul, packing

pytestmark = pytest.mark.usefixtures("threads")


def require_compiler():
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512") or not shutil.which("gcc"):
        pytest.skip("the kernel needs AVX2 and a C compiler")


def compiled_panels(weight):
    require_compiler()
    return packing.CompiledPanelWeight(weight)


@pytest.mark.parametrize(
    "source", sorted(Path(compiled.__file__).parent.glob("*.c")), ids=lambda path: path.name
)
def test_every_kernel_builds(source):
    """Its users would fall back to PyTorch without a word."""
    require_compiler()
    assert compiled._library(source)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_weights_are_packed_without_a_working_compiler(compiler, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(compiled, "kernel", compiled.kernel.__wrapped__)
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


LAYOUTS = {
    "rows": torch.randn,
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "strided": lambda rows, columns: torch.randn(2 * rows, 3 * columns)[1::2, 2::3],
    "broadcast": lambda rows, columns: torch.randn(columns).expand(rows, -1),
}
BLOCKED_SIZES = [(1, 1, 1), (6, 768, 16), (13, 1603, 300), (1100, 50, 131), (2300, 9, 20)]
THIN_SIZES = [(1, 1, 8), (301, 70, 8), (301, 5, 88), (7, 70, 104), (2, 33, 8), (24, 32, 24)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "product, m, k, n",
    [(matmul.blocked_product, *sizes) for sizes in BLOCKED_SIZES]
    + [(matmul.thin_product, *sizes) for sizes in THIN_SIZES],
)
def test_our_own_products(product, m, k, n, layout):
    require_compiler()
    torch.manual_seed(0)
    a, b, row = LAYOUTS[layout](m, k), LAYOUTS[layout](k, n), torch.randn(n)
    exact = (a.double() @ b.double()).float()
    close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=0)
    fenced = torch.full((m + 2, n), torch.nan)
    out = fenced[1:-1]
    close(product(out, a, b, None), exact)
    close(product(out, a, b, row), exact + row)
    total = torch.randn(m, n)
    close(product(out.copy_(total), a, b, out), exact + total)
    assert fenced[[0, -1]].isnan().all()


@pytest.mark.parametrize("count", [2, 3, 4, 12])
@pytest.mark.parametrize("m, n", [(5, 300), (300, 5), (130, 150), (2500, 2600)])
def test_a_product_is_the_same_on_any_number_of_threads(m, n, count):
    require_compiler()
    a, b, row, found = torch.randn(m, 11), torch.randn(11, n).half(), torch.randn(n), []
    for threads in (1, count):
        torch.set_num_threads(threads)
        found.append(matmul.blocked_product(torch.full((m, n), torch.nan), a, b, row))
    assert torch.equal(*found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_our_own_product_widens_half_precision(dtype):
    require_compiler()
    torch.manual_seed(0)
    a, b = torch.randn(7, 405), torch.randn(405, 141).to(dtype)
    for laid_out in (b, b.T.contiguous().T):
        found = matmul.blocked_product(torch.empty(7, 141), a, laid_out, None)
        torch.testing.assert_close(found, (a.double() @ b.double()).float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("a_layout", ["rows", "columns"])
@pytest.mark.parametrize("b_layout", ["rows", "columns"])
@pytest.mark.parametrize(
    "m, k, n", [(70, 300, 2100), (8, 400, 400), (400, 8, 400), (400, 400, 8), (400, 400, 5)]
)
def test_large_products_are_right_by_whichever_route_this_processor_takes(
    m, k, n, a_layout, b_layout
):
    torch.manual_seed(0)
    a, b, bias = LAYOUTS[a_layout](m, k), LAYOUTS[b_layout](k, n), torch.randn(2 * n)[::2]
    exact = (a.double() @ b.double()).float()
    close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=0)
    close(matmul.matmul(a, b, bias, torch.float32), exact + bias)
    close(matmul.add_product(torch.ones(m, n), a, b), exact + 1)
    close(matmul.add_product(torch.ones(n, m).T, a, b), exact + 1)
