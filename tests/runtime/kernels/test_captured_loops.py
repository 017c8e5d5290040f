"""Plain programs whose loops fast mode may capture, against NumPy."""

import re
import weakref

import numpy as np
import popxl
import pytest
import torch
from popxl import ops

import popxl_torch
from popxl_torch.fast import Device, read_variable, write_variable

pytestmark = pytest.mark.usefixtures("threads")


def check_two_rounds(width, step, reference=None, device=None):
    """`step(x, weight)` is the next `x`. Each run has another input. Returns the loop's status."""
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
    with popxl.Session(ir, device or Device("cpu")) as session:
        for x in random.standard_normal((3, 1, width), np.float32):
            found = session.run({source: x})[sink]
            for _ in range(2):
                x = (reference or step)(x, weight)
            np.testing.assert_allclose(found, x, atol=1e-4)
        with popxl_torch.profile() as profile:
            session.run({source: x})
    ((name, status),) = profile.loops.items()
    assert popxl_torch.listing(session).endswith(f"# Loop {name}: {status}")
    assert str(profile).splitlines()[-1].startswith("Loop ")
    return status


@pytest.mark.parametrize("width", [256, 260])  # whole panels, and a part of one
def test_a_bias_that_is_a_view_of_the_other_operand(width):
    def step(x, weight):
        bias = x.reshape((width,))  # Made first, so that the product can take it in.
        return x @ weight + bias

    assert check_two_rounds(width, step) == "captured"


def test_pytorchs_default_type_does_not_reach_the_kernels():
    torch.set_default_dtype(torch.float64)  # A narrower one would have them write out of bounds.
    try:
        assert check_two_rounds(256, lambda x, weight: (x @ weight) * x) == "captured"
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_reshape_that_must_copy_is_replayed_too():
    def step(x, weight):
        return (x @ weight).reshape((4, 16)).T.reshape((1, 64))

    assert check_two_rounds(64, step) == "captured"


def test_an_op_without_a_capturable_kernel_is_named_with_its_line():
    status = check_two_rounds(64, lambda x, w: ops.tanh(x @ w), lambda x, w: np.tanh(x @ w))
    assert re.match(rf"not captured: tanh at {__file__}:\d+ has no capturable kernel", status)


def test_any_op_may_compute_what_is_the_same_in_each_run():
    table = np.linspace(0, 1, 1 << 17, dtype=np.float32)  # too large to be hoisted

    def step(x, weight):
        return x @ weight + ops.tanh(popxl.constant(table))[-64:]

    assert check_two_rounds(64, step, lambda x, w: x @ w + np.tanh(table)[-64:]) == "captured"


def test_offloading_keeps_a_loop_in_python(tmp_path):
    status = check_two_rounds(64, lambda x, w: x @ w, device=Device("cpu", "disk", tmp_path))
    assert status == "not captured: remote buffers are offloaded"


def test_a_recording_does_not_keep_a_replaced_variable_alive():
    ir = popxl.Ir()
    with ir.main_graph:
        buffer = popxl.remote_buffer((4,), popxl.float32, 1)
        variable = popxl.remote_variable(np.ones(4, np.float32), buffer, 0)
        first, sink = popxl.constant(np.zeros(4, np.float32)), popxl.d2h_stream((4,), popxl.float32)
        body = ir.create_graph(lambda x: x + ops.remote_load(buffer, 0), first)
        ops.host_store(sink, ops.repeat(body, 2, first)[0])
    with popxl.Session(ir, Device("cpu")) as session:
        assert session.run()[sink][0] == 2 and popxl_torch.listing(session).endswith(": captured")
        old = weakref.ref(read_variable(session, variable)[0].untyped_storage())
        assert old() is not None
        write_variable(session, variable, lambda group: torch.arange(5.0, 9))
        assert old() is None and session.run()[sink][0] == 10


def run_with_buffer(body, feeds):
    """Repeat `body(buffer, index, x)` over entries that hold 1 and 10. Each feed is `index, x`."""
    ir = popxl.Ir()
    with ir.main_graph, popxl.in_sequence():
        buffer = popxl.remote_buffer((4,), popxl.float32, 2)
        for entry in (0, 1):
            popxl.remote_variable(np.full(4, 10**entry, np.float32), buffer, entry)
        sources = popxl.h2d_stream((), popxl.int32), popxl.h2d_stream((4,), popxl.float32)
        sink, inputs = popxl.d2h_stream((4,), popxl.float32), [*map(ops.host_load, sources)]
        graph = ir.create_graph(lambda index, x: (index, body(buffer, index, x)), *inputs)
        ops.host_store(sink, ops.repeat(graph, 2, *inputs)[1])
    with popxl.Session(ir, Device("cpu")) as session:
        arrays = [(np.array(index, np.int32), np.full(4, x, np.float32)) for index, x in feeds]
        found = [session.run(dict(zip(sources, each)))[sink][0] for each in arrays]
    return found, popxl_torch.listing(session).splitlines()[-1]


def test_a_load_whose_entry_the_host_chooses_is_not_captured():
    found, status = run_with_buffer(lambda b, i, x: x + ops.remote_load(b, i), [(0, 0), (1, 0)])
    assert found == [2, 20] and status.endswith("may load another entry in each run")


def test_a_store_of_a_new_tensor_is_not_captured():
    def body(buffer, index, x):
        total = x + ops.remote_load(buffer, 0)
        ops.remote_store(buffer, 0, total)
        return total

    found, status = run_with_buffer(body, [(0, 1), (0, 1)])
    assert found == [4, 10] and "stores something other than" in status
