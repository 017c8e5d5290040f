"""Plain programs whose loops fast mode may record, against NumPy."""

import numpy as np
import popxl
import pytest
import torch
from popxl import ops

from popxl_torch.engine.backends.cpu import matmul
from popxl_torch.fast import Device

pytestmark = pytest.mark.usefixtures("threads")


def check_two_rounds(width, step, monkeypatch):
    """`step(x, weight)` is the next `x`. Each run has another input."""
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: False)
    random = np.random.default_rng(0)
    weight = random.standard_normal((width, width), np.float32) / 16
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer(weight.shape, popxl.float32, 1)
        popxl.remote_variable(weight, buffer, 0)
        source = popxl.h2d_stream((1, width), popxl.float32)
        sink = popxl.d2h_stream((1, width), popxl.float32)
        first = ops.host_load(source)
        body = ir.create_graph(lambda x: step(x, ops.remote_load(buffer, 0)), first)
        ops.host_store(sink, ops.repeat(body, 2, first)[0])
    with popxl.Session(ir, Device("cpu")) as session:
        for x in random.standard_normal((3, 1, width), np.float32):
            found = session.run({source: x})[sink]
            for _ in range(2):
                x = step(x, weight)
            np.testing.assert_allclose(found, x, atol=1e-4)


@pytest.mark.parametrize("width", [256, 260])  # Only whole panels have their bias added in C.
def test_a_bias_that_is_a_view_of_the_other_operand(width, monkeypatch):
    def step(x, weight):
        bias = x.reshape((width,))  # Made first, so that the product can take it in.
        return x @ weight + bias

    check_two_rounds(width, step, monkeypatch)


def test_pytorchs_default_type_does_not_reach_the_kernels(monkeypatch):
    torch.set_default_dtype(torch.float64)  # A narrower one would have them write out of bounds.
    try:
        check_two_rounds(256, lambda x, weight: (x @ weight) * x, monkeypatch)
    finally:
        torch.set_default_dtype(torch.float32)
