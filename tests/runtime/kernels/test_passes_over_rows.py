"""The compiled passes over activations, against PyTorch in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from kernel_libraries import X86, function_of, native_library

from popxl_torch.engine.backends.cpu import rows
from popxl_torch.engine.ops import head
from popxl_torch.engine.ops.cache import PAGED_ATTENTION, WRITE_PAGES
from popxl_torch.engine.ops.elementwise import GELU, GELU_GRADIENT
from popxl_torch.engine.ops.random import DROPOUT, Mask

pytestmark = pytest.mark.usefixtures("threads")

SEED = torch.tensor([3, 2**32 - 5])


@pytest.fixture(params=[None, *X86[:2]])
def route(request):
    """An instruction set, or None for the plain forms."""
    torch.manual_seed(0)
    return request.param


def test_gelu_and_its_gradient(route):
    gelu, gradient = (
        partial(function_of(route, op), approximate="tanh") for op in (GELU, GELU_GRADIENT)
    )
    x = torch.cat([torch.linspace(-12, 12, 40_001), torch.tensor([-1e12, 1e12, 1e-30, torch.nan])])
    exact, grad = x.double().requires_grad_(), torch.rand(len(x)) - 0.5
    expected = F.gelu(exact, approximate="tanh")
    expected.backward(grad.double())
    close = {"atol": 2e-6, "rtol": 2e-6, "equal_nan": True}
    torch.testing.assert_close(gelu(x), expected.detach().float(), **close)
    torch.testing.assert_close(gradient(grad, x), exact.grad.float(), **close)


@pytest.mark.parametrize("width", [1, 8, 13, 5000])
def test_the_parts_of_a_softmax(width, route):
    log_sum_exp, scaled_exponentials = (
        partial(getattr(rows, name), native_library(route))
        if route
        else getattr(head.Routines(), name)
        for name in ("log_sum_exp", "scaled_exponentials")
    )
    x, factors = torch.randn(9, width) * 30 - 200, torch.randn(9)
    totals = log_sum_exp(x)
    torch.testing.assert_close(totals, x.double().logsumexp(1).float())
    expected = (x.double() - totals[:, None]).exp() * factors[:, None]
    found = scaled_exponentials(x, totals, factors)
    torch.testing.assert_close(found, expected.float(), atol=1e-12, rtol=1e-5)
    x[4, -1] = torch.nan
    assert log_sum_exp(x).isnan().tolist() == [row == 4 for row in range(9)]


@pytest.mark.parametrize("rate", [0.0, 0.01, 0.5, 0.9])
def test_dropout_is_the_same_by_every_route_and_looks_random(rate, route):
    dropout, count = function_of(route, DROPOUT), 400_003
    out = dropout(torch.ones(count), SEED, rate)
    dropped = Mask.of(SEED, rate).dropped((count,), out.device)
    torch.testing.assert_close(out, ~dropped / (1 - rate))
    centred, noise = dropped.float() - rate, 4.5 / count**0.5
    assert centred.mean().abs() <= noise * (rate * (1 - rate)) ** 0.5
    others = [centred.roll(lag) for lag in (1, 2, 8, 768, 4096, 65536)]
    for change in ([1, 0], [0, 1], [1, 1]):  # as a shard's number is added
        others.append(
            (dropout(torch.ones(count), SEED + torch.tensor(change), rate) == 0) * 1.0 - rate
        )
    for other in others:
        assert (centred * other).mean().abs() <= noise * rate * (1 - rate)


def ints(*lists):
    return [torch.tensor(values, dtype=torch.int32) for values in lists]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_cache_in_half_precision(dtype, route):
    write, read = function_of(route, WRITE_PAGES), function_of(route, PAGED_ATTENTION)
    keys, values = torch.randn(2, 3, 50, 2, 24).to(dtype)
    q, k, v = torch.randn(2, 6, 24).to(dtype).split(2, dim=1)
    sequences = ints([[2, 1], [0, 0]], [0, 1, 2], [71, 1])
    write(keys, values, k, v, *sequences)
    assert torch.equal(keys[1, 20], k[0]) and torch.equal(values[0, 0], v[1])
    out = read(q, keys, values, *sequences, *ints(68), torch.tensor(0.3))
    seen = [t[[2, 1]].flatten(0, 1)[3:71] for t in (keys, values)]
    heads = [t.double().transpose(0, 1) for t in (q[:1], *seen)]
    expected = F.scaled_dot_product_attention(*heads, scale=0.3).transpose(0, 1)
    torch.testing.assert_close(out, torch.cat([expected.to(dtype), v[1:]]))


@pytest.mark.parametrize(
    "page, starts, length, fault",
    [
        (3, [0, 1], 1, "no places"),
        (-1, [0, 1], 1, "no places"),
        (0, [0, 1], 11, "no places"),
        (0, [0, 1], -1, "no places"),
        (0, [0, 2], 5, "must rise"),
        (0, [1, 0], 5, "must rise"),
        (0, [-1, 0], 5, "must rise"),
    ],
)
def test_a_place_outside_the_cache_is_refused(page, starts, length, fault, route):
    write, read = function_of(route, WRITE_PAGES), function_of(route, PAGED_ATTENTION)
    keys, new = torch.zeros(3, 10, 1, 8), torch.ones(1, 1, 8)
    sequences = ints([[page]], starts, [length])
    with pytest.raises(IndexError, match=fault):
        write(keys, keys, new, new, *sequences)
    with pytest.raises(IndexError, match=fault):
        read(new, keys, keys, *sequences, *ints(5), torch.tensor(1.0))
    assert not keys.any()
