"""What strict mode refuses, warns of, or exposes in the results."""

import inspect
import runpy
import sys
import warnings

import numpy as np
import popxl
import pytest
from core_pitfalls import PITFALLS, graph_of, running
from core_programs import evaluate, program, random
from popart import popart_exception
from popxl import ops
from popxl_addons.layers import LayerNorm

from popxl_torch.engine.ir.notices import PortabilityWarning, SimulatorWarning


def complaint(error, run):
    with pytest.raises(error) as raised:
        run()
    return str(raised.value)


@pytest.mark.parametrize("run, error, advice", PITFALLS.values(), ids=list(PITFALLS))
def test_a_pitfall_is_reported_at_its_lines_and_its_twin_passes(run, error, advice):
    message = complaint(error, lambda: run(right=False))
    assert advice.search(message), message
    lines, first = inspect.getsourcelines(run)
    for number, line in enumerate(lines, first):
        assert "# <-" not in line or f"core_pitfalls.py:{number}" in message
    run(right=True)


def _remote_slot(x, right):
    buffer = popxl.remote_buffer(x.shape, x.dtype, 2)
    ops.remote_store(buffer, 0, x)
    return ops.remote_load(buffer, 0 if right else 1)


def _output_row(x, right):
    popxl.gir().num_host_transfers = 1 if right else 2
    return x


@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize(
    "build",
    [
        _remote_slot,
        _output_row,
        lambda x, right: ops.gather(x, popxl.constant([2]), zero_OOR=right),
        lambda x, right: ops.gather(x, popxl.constant([-1]), zero_OOR=right),
        lambda x, right: ops.init(x.shape, x.dtype, init_type="zero" if right else "undef"),
    ],
)
def test_undefined_memory_is_poisoned(build, right):
    with program() as ir:
        (result,) = evaluate(ir, "ipu_model", build(popxl.variable(random(2, 3)), right))
    assert np.isnan(result).any() != right


def _outputs_after_autodiff(x):
    graph = graph_of(lambda t: ops.tanh(t) * ops.exp(t), x)
    popxl.transforms.autodiff(graph)
    return ops.call(graph, x)


@pytest.mark.parametrize(
    "error, wrong, right",
    [
        (TypeError, lambda x: x.reshape(3, 2), lambda x: x.reshape((3, 2))),
        (AttributeError, lambda x: x.sum(), ops.sum),
        (
            ValueError,
            lambda x: [y for (y,) in [_outputs_after_autodiff(x)]],
            lambda x: _outputs_after_autodiff(x)[0],
        ),
    ],
)
def test_python_itself_refuses_some_habits(error, wrong, right):
    with pytest.raises(error), running() as x:
        wrong(x)
    with running() as x:
        right(x)


@pytest.mark.skipif(sys.version_info < (3, 10), reason="This Python cannot run the program.")
def test_newer_syntax_is_reported(tmp_path):
    start = "import popxl\nwith (ir := popxl.Ir()).main_graph: -popxl.variable(1)\n"
    (tmp_path / "new.py").write_text(f"{start}match 1:\n  case 1: popxl.Session(ir)\n")
    (tmp_path / "old.py").write_text(f"{start}if 1 == 1: popxl.Session(ir)\n")
    message = complaint(PortabilityWarning, lambda: runpy.run_path(str(tmp_path / "new.py")))
    assert "new.py:4" in message and "Python 3.8" in message
    runpy.run_path(str(tmp_path / "old.py"))


def test_an_error_inside_the_addons_names_the_users_line():
    with pytest.raises(
        popart_exception, match=r"\(at .*test_core_strict_mode.py:\d+\)$"
    ), running() as x:
        LayerNorm().create_graph(ops.cast(x, popxl.int32))


def test_the_programs_own_errors_are_left_as_they_are():
    with pytest.raises(ValueError, match=r"^mine$"), running():
        raise ValueError("mine")


def test_by_default_a_warning_lets_the_program_run():
    with pytest.warns(PortabilityWarning) as caught:
        PITFALLS["element_of_a_shard"].run(right=False)
    assert [w.filename for w in caught if w.category is PortabilityWarning] == [
        inspect.getfile(graph_of)
    ]


@pytest.mark.parametrize(
    "replicas, size, reason", [(2, 1, "more than one replica"), (1, 700_000, "2.5 MB")]
)
def test_the_limits_of_graphcores_simulator_have_their_own_warning(replicas, size, reason):
    def compile_for(device, replicas, size):
        with program(replicas) as ir:
            ops.negate(popxl.variable(np.zeros(size, np.float32)))
        popxl.Session(ir, device)

    with pytest.warns(SimulatorWarning, match=reason):
        compile_for("ipu_model", replicas, size)
    warnings.simplefilter("error")
    compile_for("ipu_hw", replicas, size)
    compile_for("ipu_model", 1, 600_000)
