"""Every route to a matrix product gives that of plain PyTorch."""

import functools

import pytest
import torch
from kernel_libraries import X86, kernels_of, native_library

from popxl_torch.engine.backends.cpu import matmul
from popxl_torch.engine.backends.cpu.processor import Processor
from popxl_torch.engine.backends.protocol import Operand
from popxl_torch.engine.ir.dtypes import float32
from popxl_torch.engine.ops.products import PACKED_MATMUL, add_product

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture(params=X86[:2])
def library(request):
    return native_library(request.param)


def operand(t):
    return Operand(tuple(t.shape), t.dtype)


def routes_for(library, a, b):
    """Those that multiply in float32."""
    routes = [*matmul.routes(Processor(), library), matmul.PLAIN_ROUTE]
    return [route for route in routes if route.accepts(operand(a.float()), operand(b))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [1, 2, 3, 5, 40])
@pytest.mark.parametrize("depth, width", [(3, 5), (7, 64), (33, 130), (5000, 200)])
def test_packed_products(library, dtype, rows, depth, width):
    torch.manual_seed(0)
    x, weight, bias = (torch.randn(s).to(dtype) for s in ((rows, depth), (depth, width), (width,)))
    exact = x.double() @ weight.double()
    tolerance = max(torch.finfo(dtype).eps, 1e-5) * exact.abs().max().item()
    for kernel in kernels_of(library, PACKED_MATMUL):
        if kernel.accepts(operand(x), operand(weight)):
            packed = kernel.weight_layout(weight)
            assert torch.equal(packed.unpack(), weight)
            for given, expected in ((None, exact), (bias, exact + bias)):
                product = kernel.run(x, packed, given)
                assert product.dtype == dtype
                torch.testing.assert_close(product.double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_products_of_transposed_operands(library, dtype):
    torch.manual_seed(0)
    a, b, total = torch.randn(9, 5).to(dtype).T, torch.randn(7, 9).to(dtype).T, torch.randn(5, 7)
    exact = (a.double() @ b.double()).float()
    tolerance = max(torch.finfo(dtype).eps, 1e-6) * exact.abs().max().item()
    for route in routes_for(library, a, b):
        torch.testing.assert_close(route.matmul(a, b, to=float32), exact)
        found = route.add_product(total.clone(), a, b)
        torch.testing.assert_close(found, total + exact, atol=tolerance, rtol=0)


LAYOUTS = {
    "rows": torch.randn,
    "columns": lambda rows, columns: torch.randn(columns, rows).T,
    "strided": lambda rows, columns: torch.randn(2 * rows, 3 * columns)[1::2, 2::3],
    "broadcast": lambda rows, columns: torch.randn(columns).expand(rows, -1),
}
BLOCKED_SIZES = [(1, 1, 1), (6, 768, 16), (13, 1603, 300), (1100, 50, 131), (2300, 9, 20)]
# The last size is in vectors.
THIN_SIZES = [(1, 1, 1), (301, 70, 1), (301, 5, 11), (7, 70, 13), (2, 33, 1), (24, 32, 3)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "product, m, k, n",
    [(matmul.blocked_product, *sizes) for sizes in BLOCKED_SIZES]
    + [(matmul.thin_product, *sizes) for sizes in THIN_SIZES],
)
def test_our_own_products(product, m, k, n, layout, library):
    n *= library.sizes.lanes if product is matmul.thin_product else 1
    torch.manual_seed(0)
    a, b, row = LAYOUTS[layout](m, k), LAYOUTS[layout](k, n), torch.randn(n)
    exact = (a.double() @ b.double()).float()
    close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=0)
    fenced = torch.full((m + 2, n), torch.nan)
    out = fenced[1:-1]
    close(product(library, out, a, b, None), exact)
    close(product(library, out, a, b, row), exact + row)
    total = torch.randn(m, n)
    close(product(library, out.copy_(total), a, b, out), exact + total)
    assert fenced[[0, -1]].isnan().all()


@pytest.mark.parametrize("count", [2, 3, 4, 12])
@pytest.mark.parametrize("m, n", [(5, 300), (300, 5), (130, 150), (2500, 2600)])
def test_a_product_is_the_same_on_any_number_of_threads(m, n, count, library):
    a, b, row, found = torch.randn(m, 11), torch.randn(11, n).half(), torch.randn(n), []
    for threads in (1, count):
        torch.set_num_threads(threads)
        found.append(matmul.blocked_product(library, torch.full((m, n), torch.nan), a, b, row))
    assert torch.equal(*found)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_our_own_product_widens_half_precision(dtype, library):
    torch.manual_seed(0)
    a, b = torch.randn(7, 405), torch.randn(405, 141).to(dtype)
    for laid_out in (b, b.T.contiguous().T):
        found = matmul.blocked_product(library, torch.empty(7, 141), a, laid_out, None)
        torch.testing.assert_close(found, (a.double() @ b.double()).float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_a_large_product_of_another_type_is_added_in_bands(layout):
    torch.manual_seed(0)
    a, b = (LAYOUTS[layout](*shape).round().bfloat16() for shape in [(4100, 3), (3, 2048)])
    total = LAYOUTS[layout](4100, 2048)
    expected = total + a.float() @ b.float()  # Small whole numbers, which bfloat16 holds exactly.
    assert add_product(total, a, b, widen=lambda t: t) is total
    assert torch.equal(total, expected)


@pytest.mark.parametrize("a_layout", ["rows", "columns"])
@pytest.mark.parametrize("b_layout", ["rows", "columns"])
@pytest.mark.parametrize(
    "m, k, n", [(70, 300, 2100), (8, 400, 400), (400, 8, 400), (400, 400, 8), (400, 400, 5)]
)
def test_large_products_are_right_by_every_route(m, k, n, a_layout, b_layout, library):
    torch.manual_seed(0)
    a, b, bias = LAYOUTS[a_layout](m, k), LAYOUTS[b_layout](k, n), torch.randn(2 * n)[::2]
    exact = (a.double() @ b.double()).float()
    close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=0)
    for route in routes_for(library, a, b):
        close(route.matmul(a, b, bias, to=float32), exact + bias)
        close(route.add_product(torch.ones(m, n), a, b), exact + 1)
        close(route.add_product(torch.ones(n, m).T, a, b), exact + 1)
