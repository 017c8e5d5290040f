"""Constant weights take their kernel's layout only where that is safe, and read back unchanged."""

import numpy as np
import popxl
import pytest
import torch
from core_programs import program, store
from popxl import ops

from popxl_torch import fast
from popxl_torch.engine.backends.cpu import build

pytestmark = pytest.mark.skipif(not build.instruction_sets(), reason="needs the C kernels")

OUTPUTS, GROUPS = 37, 3


def run(ir, results, written):
    """Return the results, the kernels that ran, and the variables as read back."""
    with ir.main_graph:
        streams = [store(t) for t in results]
    with fast.kernels_used() as used, popxl.Session(ir, fast.Device("cpu")) as session:
        for variable, value in written:
            fast.write_variable(session, variable, lambda group, value=value: value)
        found = session.run()
        read = [fast.read_variable(session, variable)[0].clone() for variable, _ in written]
    return [found[stream] for stream in streams], {op: kernel for kernel, op in used}, read


def quantised(bits):
    """Return the variables with their values, and the matrix that those stand for."""
    codes = torch.randint(2**bits, (OUTPUTS, GROUPS, 64))
    scales, offsets = (torch.randn(2, OUTPUTS, GROUPS, 1) / 2**bits).half()
    words = (codes.unflatten(-1, (16, 4)) << torch.tensor([12, 8, 4, 0])).sum(-1)
    parts = codes.to(torch.uint8) if bits == 8 else words.to(torch.int16), scales, offsets
    matrix = (codes * scales.double() + offsets.double()).flatten(1)
    return [(popxl.variable(np.zeros_like(t.numpy())), t) for t in parts], matrix.numpy()


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "rows, other_use, kernel",
    [
        ([1], None, "integer_panels"),
        ([200, 8], None, "integer_panels"),
        ([200], None, "integer"),
        ([1], "decoded", "integer"),
        ([1], "scales", "integer"),
    ],
)
def test_codes_are_packed_with_their_factors_or_not_at_all(bits, rows, other_use, kernel):
    torch.manual_seed(0)
    inputs = [torch.randn(count, GROUPS * 64).numpy() for count in rows]
    with program() as ir:
        written, matrix = quantised(bits)
        weight = [variable for variable, _ in written]
        results = [fast.quantized_matmul(popxl.constant(x), weight) for x in inputs]
        expected = [x @ matrix.T for x in inputs]
        if other_use == "decoded":
            results, expected = [*results, fast.dequantize(weight)], [*expected, matrix]
        if other_use == "scales":
            results, expected = [*results, -weight[1]], [*expected, -written[1][1].numpy()]
    found, kernels, read = run(ir, results, written)
    assert kernels["quantized_matmul"] == kernel
    for actual, wanted in zip(found, expected):
        np.testing.assert_allclose(actual, wanted, atol=1e-4 * np.abs(wanted).max())
    assert all(torch.equal(back, value) for back, (_, value) in zip(read, written))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("is_tied", [False, True])
def test_float32_weights_written_in_another_type_give_float32_results(stored, is_tied):
    torch.manual_seed(0)
    table, head = torch.randn(2, 41, 19, dtype=torch.float64).to(stored)
    ids = [40, 0, 7]
    with program() as ir:
        written = [(popxl.variable(np.zeros((41, 19), np.float32)), t) for t in (table, head)]
        rows = ops.gather(written[0][0], popxl.constant(ids, popxl.int32))
        logits = rows @ written[0 if is_tied else 1][0].T
    (found_rows, found), kernels, read = run(ir, [rows, logits], written[: 2 - is_tied])
    assert (kernels.get("gather"), kernels.get("packed_matmul")) == (
        (None, None) if is_tied else ("widening", "panels")
    )
    np.testing.assert_array_equal(found_rows, table[ids].float())
    exact = table[ids].double() @ (table if is_tied else head).double().T
    np.testing.assert_allclose(found, exact, atol=1e-5)
    assert all(torch.equal(back, value.float()) for back, (_, value) in zip(read, written))
