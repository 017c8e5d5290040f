"""A run's folder, with a few bytes standing in for the tensors."""

import errno
import fcntl
import glob
import itertools
import json
import math
import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from watched_runs import during_steps

import podtune
from podtune.atomic import DurableFolder, digest
from podtune.data.files import RUN_MARK
from podtune.errors import InputError, RunError
from podtune.settings import FinetuneSettings, resolve
from podtune.settings.saving import as_yaml
from podtune.training.checkpoints import RunState, read_manifest, verify
from podtune.training.run_folder import FolderOptions, RunFolder

SETTINGS = FinetuneSettings(model="m", data="d.jsonl", output="runs/a", steps=3)
RUN = Path("runs/a")


def snapshot(folder="."):
    paths = Path(folder).rglob("*")
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in paths}


def fill(folder, names, content):
    folder.mkdir()
    for name in names:
        (folder / name).write_text(content)


def run_folder(settings):
    return RunFolder(FolderOptions(*(getattr(settings, name) for name in FolderOptions._fields)))


def run(seed=1, files=("weights",), stop_before=None, losses=None, **changes):
    """Makes the calls that `finetune` does. Returns the step that it started from.

    With `losses`, it has those validation losses, and saves only every second step and the last.
    """
    if losses:
        changes = {"eval_fraction": 0.5, "steps": len(losses), **changes}
    settings = replace(SETTINGS, seed=seed, **changes)
    with run_folder(settings) as folder:
        folder.claim()
        earlier = folder.find_checkpoint()
        if earlier and earlier.settings["seed"] != seed:
            raise InputError("a different run")
        start = earlier.step if earlier else 0
        folder.begin(as_yaml(settings))

        def write_any_best(step):
            if folder.lacks_best(step):
                with folder.exporting_best() as new:
                    fill(new, ["weights"], f"{seed} {step}")

        write_any_best(start)
        kept = {"seed": seed, "keep_checkpoints": settings.keep_checkpoints}
        for step in range(start + 1, settings.steps + 1):
            scores = {"eval_loss": losses[step - 1]} if losses else {}
            folder.record({"step": step, "loss": seed, **scores})
            write_any_best(step)
            if step == stop_before:
                raise KeyboardInterrupt
            if losses and step % 2 and step < settings.steps:
                continue
            with folder.adding_checkpoint(RunState(kept, {}, settings.steps, step)) as new:
                fill(new, ["weights"], f"{seed} {step}")
        if not folder.has_results:
            for result in ["adapter"] * bool(settings.lora_rank) + ["model"]:
                with folder.exporting(result) as new:
                    fill(new, files, f"{seed} {settings.steps}")
        folder.finish()
    return start


def test_metrics_are_strict_json_as_soon_as_they_are_recorded():
    with run_folder(SETTINGS) as folder:
        folder.claim()
        folder.record({"step": 1, "loss": math.nan, "grad_norm": math.inf, "skipped": True})
        line = json.loads((RUN / "metrics.jsonl").read_text())
    assert line == {"step": 1, "loss": None, "grad_norm": None, "skipped": True}


def test_saved_settings_mean_the_same_from_any_directory(tmp_path):
    Path("m").mkdir()
    odd = {"tokenizer": "org/name", "revision": "0123", "adam_epsilon": 1e-9}
    Path("chat.jinja").touch()
    run(resume=True, overwrite=True, scratch_dir="scratch", chat_template="chat.jinja", **odd)
    os.chdir(RUN)
    paths = {name: tmp_path / getattr(SETTINGS, name) for name in ("model", "data", "output")}
    paths["chat_template"] = tmp_path / "chat.jinja"
    expected = replace(SETTINGS, seed=1, scratch_dir=tmp_path / "scratch", **odd, **paths)
    assert resolve(FinetuneSettings, "settings.yaml") == expected


def test_another_run_is_refused():
    run()
    before = snapshot()
    with pytest.raises(InputError, match=r"holds another run.*--resume true.*--overwrite true"):
        run()
    assert snapshot() == before


@pytest.mark.parametrize("permission", [{}, {"overwrite": True}, {"resume": True}])
@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("mine", r"holds other files \(checkpoints, model\)"),
        ("missing/../mine", "holds other files"),
        ("mine/model/weights", "is a file"),
        ("mine/model/weights/run", "mine/model/weights is a file"),
        pytest.param("x" * 300, "Cannot write", id="long"),
    ],
)
def test_an_unusable_folder_is_refused_unchanged(output, message, permission):
    Path("mine/checkpoints/step-1").mkdir(parents=True)
    fill(Path("mine/model"), ["weights"], "precious")
    before = snapshot()
    with pytest.raises(InputError, match=message):
        run(output=output, **permission)
    assert snapshot() == before


def test_a_folder_that_is_not_writable_is_refused(monkeypatch):
    def refuse(dir):  # Permission bits would not stop tests that run as root.
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)
    with pytest.raises(InputError, match="Cannot write to --output runs/a: Permission denied"):
        run()


def test_a_folder_that_looks_empty_is_used():
    RUN.mkdir(parents=True)
    (RUN / ".DS_Store").touch()
    assert run() == 0


def test_a_run_that_fails_before_its_first_step_leaves_nothing():
    with pytest.raises(MemoryError), run_folder(SETTINGS) as folder:
        folder.claim()
        folder.begin(as_yaml(SETTINGS))
        raise MemoryError
    assert snapshot() == {}


@pytest.mark.parametrize("permission", [{}, {"overwrite": True}, {"resume": True}])
def test_a_folder_in_use_is_refused_until_it_is_free(permission):
    with run_folder(SETTINGS) as folder:
        folder.claim()
        before = snapshot()
        with pytest.raises(InputError, match="Another run is using"):
            run(**permission)
        assert snapshot() == before
    run(**permission)


def test_a_finished_run_keeps_its_mark():
    run()
    assert (RUN / RUN_MARK).exists()


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks_gets_a_warning_and_no_soft_lock(code, monkeypatch, capsys):
    def refuse(*_):
        raise OSError(code, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with run_folder(SETTINGS) as killed:
        killed.claim()
        run()
    assert (RUN / RUN_MARK).read_bytes() == b""
    assert "cannot be locked (No locks available)" in capsys.readouterr().err


def test_checkpoints_are_ordered_by_number_and_only_ours_are_removed():
    run(steps=1)
    for name in ("best", "step-01", "step-1-copy"):
        shutil.copytree(RUN / "checkpoints/step-1", RUN / "checkpoints" / name)
    run(steps=11, keep_checkpoints=3, resume=True)
    kept = ["best", "step-01", "step-1-copy", "step-10", "step-11", "step-9"]
    assert sorted(os.listdir(RUN / "checkpoints")) == kept


def test_a_resume_drops_later_metrics_and_a_torn_line():
    with pytest.raises(KeyboardInterrupt):
        run(stop_before=3)
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    assert run(resume=True) == 2
    lines = (RUN / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3]


def test_a_checkpoint_alone_can_be_carried_to_a_new_folder():
    run()
    shutil.copytree(RUN / "checkpoints/step-2", "moved/checkpoints/step-2")
    assert run(output="moved", resume=True) == 2
    assert Path("moved/metrics.jsonl").read_text() == (RUN / "metrics.jsonl").read_text()


@pytest.mark.parametrize("name", ["settings.yaml", "metrics.jsonl"])
def test_a_carried_checkpoint_does_not_make_the_users_files_ours(name):
    run()
    shutil.copytree(RUN / "checkpoints/step-2", "mine/checkpoints/step-2")
    Path("mine", name).write_text("my notes")
    with pytest.raises(InputError, match="holds other files"):
        run(output="mine", resume=True)
    assert Path("mine", name).read_text() == "my notes"


def test_a_resume_never_starts_afresh_over_a_model():
    run()
    shutil.rmtree(RUN / "checkpoints")
    before = snapshot()
    with pytest.raises(InputError, match="holds a model, but no checkpoint to resume"):
        run(resume=True)
    assert snapshot() == before


def cut(path):
    os.truncate(path, path.stat().st_size - 1)


def edit(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("file", "harm", "message"),
    [
        ("weights", cut, "weights has 2 bytes, not 3"),
        ("weights", edit("3", "4"), "weights does not match its checksum"),
        ("weights", os.remove, "weights is missing"),
        ("metrics.jsonl", edit("1", "2"), "metrics.jsonl does not match its checksum"),
        ("checkpoint.json", cut, "checkpoint.json is truncated"),
        ("checkpoint.json", os.remove, "checkpoint.json is missing"),
        ("checkpoint.json", edit('_version": ', '_version": 1'), "checkpoint.json does not match"),
        ("checkpoint.json", edit('"streak": 0', '"streak": 1'), "checkpoint.json does not match"),
    ],
)
def test_a_damaged_checkpoint_is_named_kept_and_not_counted(file, harm, message, capsys):
    run()
    whole = snapshot(RUN)
    for name in ("step-3.damaged", "step-3.damaged-2"):
        harm(RUN / "checkpoints/step-3" / file)
        damaged = snapshot(RUN / "checkpoints/step-3")
        assert run(resume=True) == 2
        assert f"step-3 is damaged, and cannot be resumed: {message}" in capsys.readouterr().err
        assert snapshot(RUN / "checkpoints" / name) == damaged
        assert whole.items() <= snapshot(RUN).items()


def test_a_checkpoint_under_another_steps_name_is_not_resumed(capsys):
    run()
    (RUN / "checkpoints/step-2").rename(RUN / "checkpoints/step-20")
    assert run(resume=True) == 3
    assert "it holds step 2" in capsys.readouterr().err


def test_a_run_whose_only_checkpoint_is_damaged_starts_afresh():
    with pytest.raises(KeyboardInterrupt):
        run(stop_before=2)
    cut(RUN / "checkpoints/step-1/weights")
    assert run(resume=True) == 0
    assert sorted(os.listdir(RUN / "checkpoints")) == ["step-1.damaged", "step-2", "step-3"]


def test_a_newer_format_is_refused_and_left_alone():
    run()
    path = RUN / "checkpoints/step-3/checkpoint.json"
    newer = {**json.loads(path.read_text()), "format_version": 99}
    del newer["sha256"]
    path.write_text(json.dumps({**newer, "sha256": digest(newer)}))
    before = snapshot()
    with pytest.raises(InputError, match=r"step-3 has format version 99.*Upgrade podtune"):
        run(resume=True)
    assert snapshot() == before


def test_everything_is_flushed_before_it_takes_its_name(monkeypatch):
    flushed, fsync = {}, os.fsync

    def note(descriptor):
        flushed[os.fstat(descriptor).st_ino] = (RUN / "checkpoints/step-1").exists()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    run(steps=1)
    checkpoint = RUN / "checkpoints/step-1"
    assert not any(flushed[path.stat().st_ino] for path in (checkpoint, *checkpoint.iterdir()))
    assert flushed[checkpoint.parent.stat().st_ino] and flushed[RUN.stat().st_ino]


def test_overwriting_removes_only_our_files():
    run(1, ["weights", "old-shard"], steps=5)
    mine = ["notes.txt", "model/README.md", "model/plots/loss.png", "checkpoints/notes.txt"]
    for name in mine:
        (RUN / name).parent.mkdir(exist_ok=True)
        (RUN / name).write_text("mine")
    run(2, overwrite=True)
    assert [(RUN / name).read_text() for name in mine] == ["mine"] * 4
    assert (RUN / "model/weights").read_text() == "2 3"
    assert not (RUN / "model/old-shard").exists() and not (RUN / ".replacement").exists()
    assert sorted(os.listdir(RUN / "checkpoints")) == ["notes.txt", "step-2", "step-3"]


@pytest.mark.parametrize("rank", [0, 2])
def test_an_adapter_is_replaced_or_goes_but_a_users_file_in_it_stays(rank):
    run(1, ["weights", "old"], lora_rank=1)
    (RUN / "adapter/README.md").write_text("mine")
    run(2, overwrite=True, lora_rank=rank)
    visible = {path.name: path.read_text() for path in RUN.glob("adapter/[!.]*")}
    assert visible == {"README.md": "mine", **({"weights": "2 3"} if rank else {})}


def test_a_full_run_leaves_no_adapter_of_the_run_that_it_replaces():
    run(lora_rank=1)
    run(2, overwrite=True)
    assert not (RUN / "adapter").exists()


def test_a_glob_in_saved_settings_survives_brackets_in_the_working_directory():
    Path("[x]").mkdir()
    os.chdir("[x]")
    Path("a.csv").touch()
    lists = {"lora_rank": 1, "lora_targets": "q, v", "skip_rows": ["a=no", "b=, "]}
    run(data="*.csv", **lists)
    saved = resolve(FinetuneSettings, RUN / "settings.yaml")
    assert glob.glob(saved.data) == [os.path.abspath("a.csv")]
    assert (saved.lora_targets, saved.skip_rows) == (("q", "v"), ("a=no", "b=, "))


def test_a_users_file_in_the_way_keeps_both_runs():
    run()
    (RUN / "model/extra").write_text("mine")
    before = snapshot()
    with pytest.raises(RunError, match=r"extra is in the way.*step-3 is whole"):
        run(2, ["weights", "extra"], overwrite=True)
    assert before.items() <= snapshot().items()
    (RUN / "model/extra").unlink()
    assert run(2, ["weights", "extra"], resume=True) == 3
    assert (RUN / "model/extra").read_text() == "2 3"


def test_a_replacement_that_fails_before_saving_leaves_the_old_run_as_it_was():
    run()
    before = snapshot()
    with pytest.raises(KeyboardInterrupt):
        run(2, overwrite=True, stop_before=1)
    assert snapshot() == before


def test_a_stopped_replacement_does_not_leak_into_the_next():
    run()
    with pytest.raises(KeyboardInterrupt):
        run(2, overwrite=True, steps=9, stop_before=8)
    run(3, overwrite=True)
    assert sorted(os.listdir(RUN / "checkpoints")) == ["step-2", "step-3"]
    assert (RUN / "metrics.jsonl").read_text().count("\n") == 3


@pytest.fixture(scope="module")
def states_during():
    """Gives each state that the run's folder passes through, which a kill would leave for good."""
    watchers = []

    def look(event, _):
        if watchers and event.startswith(("open", "os.", "shutil.")):
            states = watchers.pop()
            states.append(snapshot(RUN))
            watchers.append(states)

    def states_during(action):
        watchers.append([])
        try:
            action()
        finally:
            states = watchers.pop()
        return [state for state, _ in itertools.groupby(states)]

    sys.addaudithook(look)
    return states_during


def put_back(state):
    shutil.rmtree(RUN)
    RUN.mkdir()
    for name, content in sorted(state.items()):
        (RUN / name).mkdir() if content is False else (RUN / name).write_bytes(content)


def saved_steps(seed):
    """Also checks that whatever has a checkpoint's name is whole."""
    folders = [*RUN.glob("checkpoints/step-*"), *RUN.glob(".replacement/checkpoints/step-*")]
    checkpoints = [read_manifest(folder) for folder in folders]
    for checkpoint in checkpoints:
        verify(checkpoint)
    return [each.state.step for each in checkpoints if each.state.settings["seed"] == seed]


@pytest.mark.parametrize(
    "job",
    [
        pytest.param({"seed": 2, "keep_checkpoints": 1}, id="new", marks=pytest.mark.slow),
        pytest.param({"seed": 1, "resume": True}, id="continued"),
        pytest.param(
            {"seed": 2, "overwrite": True, "lora_rank": 1}, id="LoRA", marks=pytest.mark.slow
        ),
        pytest.param({"seed": 2, "overwrite": True}, id="replacement", marks=pytest.mark.slow),
    ],
)
def test_a_kill_between_any_two_file_operations_loses_nothing(job, states_during, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # A kill does not lose what is unflushed.
    if "resume" in job or "overwrite" in job:
        run(1, steps=2, lora_rank=int("overwrite" in job))
        (RUN / "model/README.md").write_text("mine")
    old = snapshot(RUN)
    states = states_during(lambda: run(**job))
    expected, best = snapshot(RUN), 0
    assert len(states) > 30
    for state in states:
        put_back(state)
        newest = max(saved_steps(job["seed"]), default=0)
        assert newest >= best
        best = newest
        if "overwrite" in job and newest < SETTINGS.steps:
            assert old.items() <= state.items()
            if ".replacement/settings.yaml" not in state:  # It has not begun.
                assert run(**job) == 0 and snapshot(RUN) == expected
                continue
        assert run(**{**job, "resume": True}) == newest
        assert snapshot(RUN) == expected


@pytest.mark.parametrize("replaces", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_a_kill_at_any_moment_leaves_each_checkpoints_best(replaces, states_during, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    job = {"seed": 2, "losses": [5, 6, 4], "overwrite": replaces, "resume": True}
    run(**({"losses": [3, 4, 2]} if replaces else {**job, "steps": 2}))
    (RUN / "best/notes.txt").write_text("mine")
    states = states_during(lambda: run(**{**job, "resume": not replaces}))
    expected = snapshot(RUN)
    assert (expected["best/weights"], expected["best/notes.txt"]) == (b"2 3", b"mine")
    assert expected["checkpoints/best-1/weights"] == b"2 1"
    for state in states:
        if replaces and ".replacement/settings.yaml" not in state:
            continue
        put_back(state)
        run(**job)
        assert snapshot(RUN) == expected
        put_back(state)
        if max(saved_steps(2), default=0) == 2:  # The run may end there, or go another way.
            run(**{**job, "losses": [5, 6, 7]})
            assert (RUN / "best/weights").read_text() == "2 1"
            assert sorted(os.listdir(RUN / "checkpoints")) == ["step-2", "step-3"]


@pytest.mark.parametrize("can_swap", [True, False])
def test_a_folder_is_replaced_with_no_gap_or_else_one_that_is_mended(
    can_swap, states_during, monkeypatch
):
    RUN.mkdir(parents=True)
    fill(RUN / "best", ["weights"], "old")
    if not can_swap:
        monkeypatch.setattr("podtune.atomic._exchange", lambda *_: False)
    elif sys.platform != "linux":
        pytest.skip("Only Linux swaps two folders.")

    def replace_best():
        with DurableFolder(RUN).building("best") as new:
            fill(new, ["weights"], "new")

    states = states_during(replace_best)
    assert {"best/weights" in state for state in states} == {True, can_swap}
    for state in states:
        put_back(state)
        DurableFolder(RUN).recover()
        assert snapshot(RUN) in [{"best": False, "best/weights": x} for x in (b"old", b"new")]
    assert (RUN / "best/weights").read_text() == "new"


def test_a_damaged_last_checkpoint_takes_its_best_with_it():
    run(losses=[5, 6, 4])
    cut(RUN / "checkpoints/step-3/weights")
    assert run(losses=[5, 6], resume=True) == 2
    assert (RUN / "best/weights").read_text() == "1 1"


def test_a_best_that_is_all_that_a_run_left_stays_until_a_replacement_is_complete():
    with pytest.raises(KeyboardInterrupt):
        run(losses=[5, 6], stop_before=1)
    with pytest.raises(KeyboardInterrupt):
        run(2, losses=[5, 6], stop_before=1, overwrite=True)
    assert (RUN / "best/weights").read_text() == "1 1"
    run(3, overwrite=True)
    assert not (RUN / "best").exists()


def test_clearing_the_tensorboard_folder_does_not_end_a_run(tmp_path):
    def clear(*_):
        shutil.rmtree(tmp_path / "run" / "tensorboard", ignore_errors=True)

    with during_steps(clear):
        run = podtune.finetune("tiny", output=tmp_path / "run", steps=4, tp=1, tensorboard=True)
    assert run.model.is_dir()
