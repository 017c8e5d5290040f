import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import popdist
import popxl
import popxl_addons as addons
import pytest
from addons_programs import assert_close, program, random
from popxl_addons.task_session import initialise_memmap_dir_from_checkpoint, write_variables_pb

START = random(2, 3)


def counting(device="ipu_model", keys=("layer.w", "file"), max_checkpoints=1, memmap_dir=None):
    """A session on two replicas, each run of which adds its input to every variable."""
    with program(2) as ir:
        each = ir.replica_grouping(group_size=1)
        factories = {key: addons.VariableFactory(START, replica_grouping=each) for key in keys}
        state = addons.NamedVariableFactories.from_dict(factories).init("model", False, memmap_dir)
        data, source, step = addons.host_load(np.ones(3), popxl.float32, "step")
        for variable in state.tensors:
            variable += step
        sink = addons.host_store(step)
    return addons.TaskSession(
        {source: data}, [sink], state, max_checkpoints, ir=ir, device_desc=device
    )


def advance(session):
    session.run({session.inputs.step_stream: np.ones((2, 3), np.float32)})


class Loader:
    position = 0

    def save(self, filename):
        Path(filename).write_text(str(self.position))

    def resume(self, *, filename):
        self.position = int(Path(filename).read_text())

    def get_state(self):
        self.was_asked = True


def test_a_checkpoint_restores_variables_loader_and_information(device, tmp_path):
    with counting(device) as session:
        session.dataloader = Loader()
        session.dataloader.position = 7
        session.add_session_state_info({"note": "héllo"})
        advance(session)
        session.save_checkpoint(str(tmp_path))
    files = sorted(str(f.relative_to(tmp_path)) for f in tmp_path.rglob("*.*"))
    assert files == ["dataloader.bin", "model/file.npz", "model/layer.w.npz", "session_info.json"]
    with np.load(tmp_path / "model" / "layer.w.npz") as archive:
        assert_close(archive["layer.w"], START + 1)
    assert json.loads((tmp_path / "session_info.json").read_text()) == {"steps": 1, "note": "héllo"}

    resumed = counting(device)
    resumed.dataloader = Loader()
    resumed.add_session_state_info({"replaced": True})
    resumed.load_checkpoint(tmp_path, "error")
    with resumed:
        advance(resumed)
    assert resumed.session_state == {"steps": 2, "note": "héllo"}
    assert resumed.dataloader.position == 7 and resumed.dataloader.was_asked
    assert_close(resumed.get_named_tensors_data().layer.w, START + 2)


def test_streams_become_collections_and_a_loader_is_checked():
    session = counting()
    assert isinstance(session, popxl.Session) and isinstance(session.outputs, addons.OutputStreams)
    assert set(session.inputs) == set(session.expected_inputs())
    with pytest.warns(UserWarning, match="no dataloader"):
        assert session.dataloader is None
    with pytest.raises(ValueError, match="resume"):
        session.dataloader = [1, 2]
    with pytest.raises(TypeError, match="ir="):
        addons.TaskSession([], [], session.state, session.ir)


def test_the_oldest_checkpoint_goes_before_the_newest_is_written(tmp_path):
    session, seen = counting(max_checkpoints=2), []
    session.dataloader = mock.Mock(
        save=lambda _: seen.append(sorted(f.name for f in tmp_path.iterdir()))
    )
    for name in "abc":
        session.save_checkpoint(tmp_path / name)
    session.add_session_state_info({"unsaveable": object()})
    with pytest.raises(TypeError):
        session.save_checkpoint(tmp_path / "d")
    assert seen == [["a"], ["a", "b"], ["b", "c"]] and (tmp_path / "b").exists()


def test_other_processes_fetch_the_weights_but_write_nothing(tmp_path, monkeypatch):
    session = counting()
    monkeypatch.setattr(popdist, "getInstanceIndex", lambda: 1)
    with mock.patch.object(session, "get_tensors_data", wraps=session.get_tensors_data) as fetch:
        session.save_checkpoint(tmp_path / "a")
    assert fetch.called and not (tmp_path / "a").exists()


@pytest.mark.filterwarnings("error", "ignore::popxl_torch.SimulatorWarning")
@pytest.mark.parametrize("from_files", [False, True])
def test_mismatches_are_reported_in_both_directions(tmp_path, from_files):
    with counting(keys=("shared", "surplus")) as source:
        advance(source)
        source.save_checkpoint(tmp_path)
    (tmp_path / "session_info.json").unlink()
    session = counting(keys=("shared", "missing"))
    load, origin = (
        (session.load_checkpoint, tmp_path) if from_files else (session.load_from_session, source)
    )

    with pytest.raises(ValueError, match=r"\['missing'\].*\['surplus'\]"):
        load(origin, "error")
    assert_close(session.get_named_tensors_data().shared, START)
    with pytest.raises(ValueError, match="one of"):
        load(origin, "ignore")
    with pytest.warns(UserWarning, match="surplus"):
        load(origin) if from_files else load(origin, "warn")
    load(origin, "none") if from_files else load(origin)
    data = session.get_named_tensors_data()
    assert_close(np.stack([data.shared, data.missing]), [START + 1, START])
    assert session.session_state == {"steps": 0}


@pytest.mark.parametrize("name", ["model/file.npz", "session_info.json"])
def test_a_damaged_file_is_named_and_nothing_is_loaded(tmp_path, name):
    with counting() as session:
        session.save_checkpoint(tmp_path)
        advance(session)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:5])
    with pytest.raises(ValueError, match=name):
        session.load_checkpoint(tmp_path)
    assert_close(session.get_named_tensors_data().layer.w, START + 1)


def test_memory_mapped_variables_come_back_through_their_files(device, tmp_path):
    with counting(device, memmap_dir=tmp_path / "first") as session:
        advance(session)
        session.save_checkpoint(tmp_path / "saved")
    names = sorted(file.name for file in (tmp_path / "saved" / "model").iterdir())
    assert names == ["model.file.npy", "model.layer.w.npy"]

    initialise_memmap_dir_from_checkpoint(tmp_path / "saved", tmp_path / "second")
    resumed = counting(device, memmap_dir=tmp_path / "second")
    with pytest.raises(ValueError, match=r"layer\.w"):
        resumed.load_checkpoint(tmp_path / "saved", "error")
    resumed.load_checkpoint(tmp_path / "saved", "error", skip_memmap=True)
    assert_close(resumed.get_named_tensors_data().layer.w, START + 1)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        initialise_memmap_dir_from_checkpoint(tmp_path / "mistyped", tmp_path / "third")


def test_artifacts_and_histograms_go_through_wandb(tmp_path, monkeypatch):
    wandb = mock.Mock()
    wandb.Artifact.return_value.add_dir = lambda folder: shutil.copytree(folder, tmp_path / "kept")
    wandb.run.use_artifact.return_value.download.return_value = str(tmp_path / "kept")
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    session = counting(keys=["w"])
    write_variables_pb(session, {session.state.w: np.array([[1, 2, np.inf], [4, 5, 6]])})
    session.save_checkpoint("wandb://trained")
    resumed = counting(keys=["w"])
    resumed.load_checkpoint("wandb://trained:v0", "error")
    resumed.wandb_variable_histograms(step=3)
    wandb.Artifact.assert_called_once_with("trained", type="model")
    wandb.run.use_artifact.assert_called_once_with("trained:v0")
    wandb.log.assert_called_once_with({"w": wandb.Histogram.return_value}, step=3)
    assert wandb.Histogram.call_args[0][0].tolist() == [1, 2, 4, 5, 6]
