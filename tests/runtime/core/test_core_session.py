"""Sessions: host copies, of which a fast.Device has none, and what strict mode refuses."""

import contextlib

import numpy as np
import popart
import popxl
import pytest
import torch
from core_programs import evaluate, program
from popxl import ops
from popxl_addons.ops.replicated_all_reduce_TP import replicated_all_reduce_identical_inputs

from popxl_torch import fast


def counters(*initial, replicas=1):
    with program(replicas) as ir:
        variables = [popxl.variable(data) for data in initial]
        for variable in variables:
            variable += 1
    return ir, *variables


def test_a_session_runs_only_while_attached_and_freezes_its_ir(device):
    ir, count = counters(0)
    session = popxl.Session(ir, device)
    for action in (session.run, session.weights_to_host, session.weights_from_host):
        with pytest.raises(ValueError):
            action()
    for total in (2, 4):
        with session:
            with session:
                session.run()
            session.run()
        assert not session.is_attached and session.get_tensor_data(count) == total
    with pytest.raises(RuntimeError):
        ir.replication_factor = 2
    with ir.main_graph, pytest.raises(RuntimeError):
        ops.negate(count)


def test_writes_are_checked(device):
    ir, weight = counters([0.0, 0.0])
    session = popxl.Session(ir, device)
    for exception, data in (
        (TypeError, np.ones(2)),
        (TypeError, torch.ones(2)),
        (ValueError, np.ones(3, np.float32)),
    ):
        with pytest.raises(exception):
            session.write_variable_data(weight, data)
    data = np.ones(2, np.float32)
    session.write_variable_data(weight, data)
    with session:
        session.run()
    assert (session.get_tensor_data(weight).tolist(), data.tolist()) == ([2, 2], [1, 1])


def test_reads_are_views_of_the_host_copy_only_in_strict_mode(device):
    ir, count = counters(0)
    with popxl.Session(ir, device) as session:
        early = session.get_tensor_data(count)
        session.write_variable_data(count, 5)
        session.run()
        assert session.get_tensor_data(count) == 6
    assert early == (6 if device == "ipu_model" else 0)


@pytest.mark.filterwarnings("ignore:Writing a variable uploads")
def test_a_write_loses_undownloaded_changes_only_in_strict_mode(device):
    ir, written, other = counters(0, 0)
    with popxl.Session(ir, device) as session:
        session.run()
        session.write_variable_data(written, 5)
        assert session.get_tensor_data(other) == (0 if device == "ipu_model" else 1)


@pytest.mark.parametrize("fails", [False, True])
def test_the_download_on_exit_can_be_missed(fails):
    ir, count = counters(0)
    with contextlib.suppress(KeyError), popxl.Session(ir, "ipu_model", fails) as session:
        session.run()
        if fails:
            raise KeyError
    assert session.get_tensor_data(count) == 0


def test_downloads_write_through_to_a_memmap(device, tmp_path):
    ir, weight = counters(np.memmap(tmp_path / "w", np.int32, "w+", shape=2))
    with popxl.Session(ir, device) as session:
        session.write_variable_data(weight, np.array([5, 7], np.int32))
        session.run()
    assert np.fromfile(tmp_path / "w", np.int32).tolist() == [6, 8]

    ir, weight = counters(np.memmap(tmp_path / "w", np.int32, "r"))
    with popxl.Session(ir, device) as session:
        session.run()
        with pytest.raises(ValueError, match="read-only"):
            session.weights_to_host()
    assert np.fromfile(tmp_path / "w", np.int32).tolist() == [6, 8]


def test_strict_mode_poisons_undefined_memory():
    with program() as ir:
        ir.num_host_transfers = 2
        x = popxl.variable([1.0])
        *undefined, stored_once = evaluate(
            ir,
            "ipu_model",
            ops.init([1], x.dtype, init_type="undef"),
            ops.remote_load(popxl.remote_buffer([1], x.dtype), 0),
            x[[-1]],
            x,
        )
    assert np.isnan(undefined).all()
    np.testing.assert_array_equal(stored_once, [[1], [np.nan]])


@pytest.mark.parametrize(
    "build, message",
    [
        (lambda x: ops.cast(x, fast.bfloat16), "bfloat16"),
        (lambda x: ops.cast(x, popxl.float64), "float64"),
        (replicated_all_reduce_identical_inputs, "apply_pre_alias_patterns"),
    ],
)
def test_only_strict_mode_refuses_what_the_sdk_would(build, message):
    with program() as ir:
        build(popxl.variable(1.0))
    with pytest.raises(popart.popart_exception, match=message):
        popxl.Session(ir, "ipu_model")
    popxl.Session(ir, fast.Device())


def test_devices(capsys):
    ir, _ = counters(0, replicas=2)
    for name in ("cpu", "tpu"):
        with pytest.raises(ValueError):
            popxl.Session(ir, name)
    popxl.Session(ir, popart.DeviceInfo())
    popxl.Session(ir, "ipu_hw")
    assert capsys.readouterr().err.count("simulated") == 1
    with pytest.raises(RuntimeError):
        popxl.Session(popxl.Ir())


@pytest.mark.parametrize("name", ["ipu_model", "ipu_hw"])
def test_detaching_by_hand(name):
    ir, count = counters(0)
    session = popxl.Session(ir, name)
    for total in (1, 2):
        session.__enter__().run()
        assert session.get_tensor_data(count) == total
        before = session._was_attached_stack.pop()
        assert isinstance(before, popart.DeviceInfo) if name == "ipu_hw" else before is False
        session._device.detach()
        session._pb_session.setEngineIsLoaded(False)
        if isinstance(before, popart.DeviceInfo):
            session._set_device(before)
        assert not session.is_attached


def test_a_given_device_is_attached_while_the_session_is():
    device = popart.DeviceInfo()
    with popxl.Session(counters(0)[0], device):
        assert device.isAttached
    assert not device.isAttached


def test_an_offline_device_only_compiles(monkeypatch):
    monkeypatch.setenv("POPXL_OFFLINE_DEVICE", "ipu2")
    session = popxl.Session(counters(0, replicas=2)[0], "cpu")
    with pytest.raises(RuntimeError, match="POPXL_OFFLINE_DEVICE"), session:
        pass
    assert not session.is_attached and not session._was_attached_stack


def test_an_upload_restores_the_last_download():
    ir, count = counters(0)
    with popxl.Session(ir) as session:
        session.run()
        assert not count.in_sync_with_ipu
        session.weights_to_host()
        assert count.in_sync_with_ipu
        session.run()
        session.weights_from_host()
        assert session.get_tensor_data(count) == 1


def test_only_variables_are_written_and_constants_are_also_read(device):
    with program() as ir:
        w, c = popxl.variable(1), popxl.constant([2, 3])
        total = w + c
    session = popxl.Session(ir, device)
    data = session.get_tensors_data([w, c])
    assert (session.ir, data[w], data[c].tolist()) == (ir, 1, [2, 3])
    with pytest.raises(TypeError):
        session.get_tensor_data(total)
    with pytest.raises(TypeError):
        session.write_variable_data(c, data[c])


def test_graphs_that_nothing_calls_are_discarded():
    def unused():
        ops.cast(ops.host_load(popxl.h2d_stream([1], popxl.float32)), popxl.float64)

    ir, _ = counters(0)
    ir.create_graph(unused)
    with popxl.Session(ir) as session:
        assert not session.expected_inputs() and session.run() == {}


@pytest.mark.parametrize("mode", ["strict", "cpu"])
def test_a_program_keeps_its_host_copies_when_the_environment_chooses_the_mode(monkeypatch, mode):
    monkeypatch.setenv("POPXL_TORCH_DEVICE", mode)
    ir, count = counters(0)
    session = popxl.Session(ir, "ipu_model", weights_to_host_on_exit=False)
    with session:
        session.run()
        session.weights_from_host()
        session.run()
        assert session.get_tensor_data(count) == 1
        session.run()
    assert session.get_tensor_data(count) == 1
