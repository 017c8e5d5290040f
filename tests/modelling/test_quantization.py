"""How weights are rounded, against NumPy in float64."""

import numpy as np
import pytest
import torch

from modelling import grids
from modelling.quantization import CODES, OFFSETS, SCALES, HeadScheme, LinearScheme, Rounding

INT8, FIRST_INT4, INT4 = Rounding(8, 1), Rounding(4, 1), Rounding(4)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def decoded(parts, inputs, unit, prefix=""):
    codes, scales, offsets = (parts[prefix + name].numpy() for name in (CODES, SCALES, OFFSETS))
    if codes.dtype == np.int16:
        codes = codes.view(np.uint16)[..., None] // [4096, 256, 16, 1] % 16
    values = codes.reshape(*scales.shape[:2], 64) * scales.astype(float) + offsets
    return values.reshape(len(values), inputs // unit, -1)[..., :unit].reshape(-1, inputs)


def error(rounding, weight, x=None, calibrated=False):
    """The relative error of the weight, or of the outputs for `x`."""
    scheme = LinearScheme(rounding, weight.shape[1], weight.shape[1])
    errors = scheme.restore(scheme.round(weight, x.T @ x if calibrated else None)) - weight
    return (
        errors.norm() / weight.norm()
        if x is None
        else (errors @ x.T).norm() / (weight @ x.T).norm()
    )


@pytest.mark.parametrize("rounding", [INT8, FIRST_INT4, INT4])
@pytest.mark.parametrize("unit", [8, 80, 160])
def test_restoring_gives_what_the_parts_stand_for(rounding, unit):
    weight, scheme = torch.randn(12, 160) * torch.rand(160), LinearScheme(rounding, 160, unit, 5)
    parts = scheme.round(weight)
    expected = decoded(parts, 160, unit)
    if rounding == INT4:
        expected *= parts["input_spreads"].numpy()
        expected = np.concatenate([expected, decoded(parts, 160, unit, "fine_")])
        np.testing.assert_allclose(expected[-5:], weight[-5:], atol=0.02)
    np.testing.assert_allclose(scheme.restore(parts), expected, atol=1e-6)


@pytest.mark.parametrize("rounding, most", [(INT8, 0.006), (FIRST_INT4, 0.088), (INT4, 0.085)])
def test_rounding_errors_are_as_small_as_the_bits_allow(rounding, most):
    """Four bits from the least to the greatest would give 0.090."""
    assert error(rounding, torch.randn(300, 640)) < most


@pytest.mark.parametrize("rounding", [INT8, FIRST_INT4, INT4])
@pytest.mark.parametrize("moments", [None, torch.zeros(128, 128)], ids=["alone", "idle inputs"])
@pytest.mark.parametrize("value", [0, 0.5])
def test_groups_without_a_range_are_exact(rounding, moments, value):
    weight, scheme = torch.full((3, 128), float(value)), LinearScheme(rounding, 128, 128)
    parts = scheme.round(weight, moments if moments is None else moments.clone())
    assert torch.equal(scheme.restore(parts), weight)


def test_calibration_keeps_groups_of_one_weight():
    weight, x, scheme = torch.randn(50, 53), torch.randn(99, 53), LinearScheme(INT4, 53, 1)
    np.testing.assert_allclose(scheme.restore(scheme.round(weight, x.T @ x)), weight, rtol=1e-3)


def test_a_large_input_with_small_weights_gets_a_fine_grid():
    sizes = torch.ones(256).index_fill_(0, torch.tensor([3, 70, 200]), 40)
    weight, x = torch.randn(100, 256) / sizes, torch.randn(50, 256) * sizes
    assert error(INT4, weight, x) < 0.09 < 0.3 < error(FIRST_INT4, weight, x)


def test_calibration_lowers_the_error_on_correlated_inputs():
    x = torch.randn(2000, 20) @ torch.randn(20, 192) + torch.randn(2000, 192) / 2
    weight = torch.randn(40, 192)
    assert error(INT4, weight, x, calibrated=True) < 0.5 * error(INT4, weight, x)


def test_calibration_spares_an_input_that_dwarfs_the_others():
    """Its weights are the outliers that a grid would otherwise clip."""
    weight, x = torch.randn(200, 128), torch.randn(500, 128)
    weight[:10, 5], x[:, 5] = 6, 300 * x[:, 5]
    assert error(INT4, weight, x, calibrated=True) < 0.4 * error(INT4, weight, x)


def test_compensation_is_that_of_the_optimal_brain_surgeon():
    """After each input, the weights that are still free minimise the error of the outputs."""
    weight, x = torch.randn(7, 150), torch.randn(400, 150) @ torch.randn(150, 150)
    grid = grids.Grid(0.3 + torch.rand(7, 3, 1) / 10, -2.5 + torch.rand(7, 3, 1) / 10)
    groups = torch.arange(150) // 50
    found = grids.Compensation(x.T @ x).round(weight, grid, groups, 4)

    moments, exact = (x.T @ x).double().numpy(), weight.double().numpy()
    order = np.argsort(-moments.diagonal())
    moments += 0.3 * np.diag(moments.diagonal() + np.sort(moments.diagonal())[74])
    expected = exact.copy()
    for count, k in enumerate(order):
        fixed, free = order[:count], order[count:]
        pull = moments[np.ix_(free, fixed)] @ (exact - expected)[:, fixed].T
        best = exact[:, k] + np.linalg.solve(moments[np.ix_(free, free)], pull)[0]
        scale, offset = (factors[:, groups[k], 0].numpy() for factors in grid)
        expected[:, k] = np.clip(np.round((best - offset) / scale), 0, 15) * scale + offset
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_inputs_that_are_not_finite_are_refused():
    with pytest.raises(ValueError, match="calibration data are not finite"):
        LinearScheme(INT4, 64, 64).round(torch.randn(3, 64), torch.full((64, 64), torch.inf))


def test_a_head_keeps_small_differences_in_the_weights_of_a_large_input():
    weight, scheme = torch.randn(500, 64), HeadScheme(64)
    weight[:, 3] = 2 + weight[:, 3] / 1000
    parts = scheme.round(weight)
    values = decoded(parts, 64, 64) * parts["input_spreads"].numpy() + parts["input_means"].numpy()
    np.testing.assert_allclose(scheme.restore(parts), values, atol=1e-6)
    assert abs(values - weight.numpy())[:, 3].max() < 2e-5
