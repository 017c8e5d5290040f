import json
import math
import os
from dataclasses import replace
from pathlib import Path

import pytest

from podtune.errors import InputError, RunError
from podtune.finetuning.output import RunFolder, check_output
from podtune.settings import FinetuneSettings, resolve

SETTINGS = FinetuneSettings(model="m", data="d.jsonl", output="runs/a", overwrite=True)
RUN = Path("runs/a")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def snapshot():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def finish(folder, loss, files=("weights",)):
    folder.record({"step": 1, "loss": loss})
    folder.model.mkdir()
    for name in files:
        (folder.model / name).write_text(str(loss))


def run(loss, files=("weights",)):
    with RunFolder(SETTINGS) as folder:
        finish(folder, loss, files)


def test_metrics_are_strict_json_as_soon_as_they_are_recorded():
    with RunFolder(SETTINGS) as folder:
        folder.record({"step": 1, "loss": math.nan, "grad_norm": math.inf, "skipped": True})
        line = json.loads((RUN / "metrics.jsonl").read_text())
    assert line == {"step": 1, "loss": None, "grad_norm": None, "skipped": True}


def test_saved_settings_mean_the_same_from_any_directory(tmp_path):
    Path("m").mkdir()
    settings = replace(SETTINGS, tokenizer="org/name", revision="0123", adam_epsilon=1e-9)
    with RunFolder(settings):
        pass
    os.chdir(RUN)
    paths = {name: tmp_path / getattr(settings, name) for name in ("model", "data", "output")}
    assert resolve(FinetuneSettings, "settings.yaml") == replace(settings, overwrite=False, **paths)


def test_another_run_is_refused():
    run(1)
    before = snapshot()
    with pytest.raises(InputError, match=r"holds another run.*--overwrite true"):
        RunFolder(replace(SETTINGS, overwrite=False))
    assert snapshot() == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("mine", r"holds other files \(model\)"),
        ("missing/../mine", "holds other files"),
        ("mine/model/weights", "is a file"),
        ("mine/model/weights/run", "mine/model/weights is a file"),
        pytest.param("x" * 300, "Cannot write", id="long"),
    ],
)
def test_an_unusable_folder_is_refused_unchanged(output, message, overwrite):
    Path("mine/model").mkdir(parents=True)
    Path("mine/model/weights").write_text("precious")
    before = snapshot()
    with pytest.raises(InputError, match=message):
        check_output(output, overwrite)
    assert snapshot() == before


def test_a_folder_that_is_not_writable_is_refused(monkeypatch):
    def refuse(dir):  # Permission bits would not stop tests that run as root.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    with pytest.raises(InputError, match="Cannot write to --output run: Permission denied"):
        check_output("run", False)


def test_a_folder_that_looks_empty_is_used():
    RUN.mkdir(parents=True)
    (RUN / ".DS_Store").touch()
    assert check_output(str(RUN), False) is False


def test_overwriting_waits_for_the_end_and_removes_only_our_files():
    run(1, ["weights", "old-shard"])
    (RUN / "notes.txt").write_text("mine")
    (RUN / "model/README.md").write_text("mine")
    before = snapshot()
    with RunFolder(SETTINGS) as folder:
        finish(folder, 2)
        assert before.items() <= snapshot().items()
    assert set(snapshot()) == set(before) - {"runs/a/model/old-shard"}
    assert (RUN / "metrics.jsonl").read_text() == '{"step": 1, "loss": 2}\n'
    assert (RUN / "model/weights").read_text() == "2"
    run(3)
    assert (RUN / "model/README.md").read_text() == (RUN / "notes.txt").read_text() == "mine"


def test_a_users_file_in_the_way_keeps_both_runs():
    run(1)
    (RUN / "model/extra").write_text("mine")
    before = snapshot()
    with pytest.raises(RunError, match="extra is in the way"):
        run(2, ["weights", "extra"])
    assert before.items() <= snapshot().items()
    assert (RUN / ".replacement/model/weights").read_text() == "2"


def test_a_failed_replacement_leaves_the_old_run_as_it_was():
    run(1)
    before = snapshot()
    with pytest.raises(KeyboardInterrupt), RunFolder(SETTINGS) as folder:
        folder.record({"step": 1, "loss": 2})
        raise KeyboardInterrupt
    assert snapshot() == before


def test_a_killed_replacement_does_not_leak_into_the_next():
    run(1)
    finish(RunFolder(SETTINGS).__enter__(), 2)
    run(3)
    assert (RUN / "metrics.jsonl").read_text() == '{"step": 1, "loss": 3}\n'


def test_a_run_that_fails_before_its_first_step_leaves_nothing():
    with pytest.raises(MemoryError), RunFolder(SETTINGS):
        raise MemoryError
    assert snapshot() == {}
