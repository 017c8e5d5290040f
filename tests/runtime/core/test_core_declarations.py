"""A bad shape, dtype or argument is refused where it is written, not when the program runs."""

import numpy as np
import popxl
import pytest
from core_programs import program, store
from popxl import ops


def in_a_subgraph(shape, dtype):
    with popxl.gir().create_empty_graph():
        popxl.graph_input(shape, dtype)


def drawn(shape, dtype):
    ops.random_normal(popxl.constant([1, 2], popxl.uint32), shape, dtype=dtype)


@pytest.mark.parametrize(
    "declare",
    [popxl.h2d_stream, popxl.d2h_stream, popxl.remote_buffer, ops.init, in_a_subgraph, drawn],
)
def test_a_declaration_needs_fixed_sizes_and_a_dtype_of_popxl(declare):
    with program():
        declare((2, 3), popxl.float32)
        with pytest.raises(ValueError, match=r"cannot be \(-1, 3\)"):
            declare((-1, 3), popxl.float32)
        with pytest.raises(TypeError, match=r"popxl\.float32"):
            declare((2, 3), np.float32)


def test_a_variable_needs_a_real_grouping_and_a_fixed_offset():
    with program(2):
        with pytest.raises(TypeError, match=r"ir\.replica_grouping"):
            popxl.variable([1, 2], replica_grouping=2)
        with pytest.raises(TypeError, match="give an int"):
            popxl.remote_variable(1, popxl.remote_buffer((), popxl.int32), popxl.constant(0))


@pytest.mark.parametrize("convert", [float, int, np.asarray, lambda t: popxl.constant([t, t])])
def test_a_tensor_has_no_value_on_the_host(convert):
    with program(), pytest.raises(TypeError, match="host_store"):
        convert(popxl.constant(1.0))


def test_outputs_are_written_into_arrays_only(device):
    with program() as ir:
        stream = store(popxl.constant([1.0]))
    with popxl.Session(ir, device) as session, pytest.raises(TypeError, match="NumPy array"):
        session.run_with_outputs({}, {stream: [0.0]})
