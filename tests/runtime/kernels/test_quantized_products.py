"""Products with quantised weights, compiled or not, against NumPy's in float64."""

import numpy as np
import pytest
import torch
from kernel_libraries import X86, function_of

from popxl_torch.engine.ops import quantized

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture(params=[None, *X86])
def multiply(request):
    return function_of(request.param, quantized.QUANTIZED_MATMUL)


def random_weight(bits, width, groups):
    random = np.random.default_rng(0)
    codes = random.integers(2**bits, size=(width, groups, 64))
    scales, offsets = random.normal(size=(2, width, groups, 1)).astype(np.float16)
    matrix = (codes * scales.astype(float) + offsets).reshape(width, -1)
    if bits == 4:
        words = (codes.reshape(width, groups, 16, 4) << [12, 8, 4, 0]).sum(-1)
        codes = words.astype(np.uint16).view(np.int16)
    parts = (codes.astype(np.uint8) if bits == 8 else codes, scales, offsets)
    return [torch.from_numpy(part) for part in parts], matrix


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("width, groups", [(1, 1), (37, 7), (100, 12)])
def test_products(multiply, bits, rows, width, groups):
    weight, matrix = random_weight(bits, width, groups)
    np.testing.assert_allclose(quantized.decode(*weight), matrix, rtol=1e-6, atol=1e-6)
    torch.manual_seed(0)
    sizes = 10 ** torch.linspace(-6, 6, rows)[:, None]
    x, bias = torch.randn(groups * 64, rows).T * sizes, torch.randn(width)
    exact = x.double().numpy() @ matrix.T
    typical = np.linalg.norm(matrix, axis=1) * sizes.numpy()
    assert (abs(multiply(x, *weight).numpy() - exact) < 1e-4 * typical).all()
    assert torch.equal(multiply(x * 0, *weight, bias), bias.expand(rows, -1))
    assert multiply(x.bfloat16(), *weight, bias.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("fault", [float("nan"), float("inf")])
def test_what_is_not_finite_shows_in_its_own_row(multiply, fault):
    x = torch.ones(2, 128)
    x[0, 70] = fault
    finite = multiply(x, *random_weight(8, 5, 2)[0]).isfinite()
    assert finite.tolist() == [[False] * 5, [True] * 5]
