"""Validation during a run, and all that is made from its metrics."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from watched_runs import flags, metrics, signalled, stop

import podtune
from podtune.cli import main
from podtune.errors import Interrupted
from podtune.programs.training import TrainingProgram
from podtune.training.metrics import review

TRAINING = [(f"{n} squared:", f" {n * n}" * (1 + n % 3)) for n in range(14)]
HELD_OUT = [(f"{n} squared:", f" {n * n}") for n in range(20, 29)]


def write(path, pairs):
    path.write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in pairs))
    return path


@torch.no_grad()
def loss_in_transformers(folder):
    model, total, count = transformers.AutoModelForCausalLM.from_pretrained(folder), 0, 0
    for prompt, completion in HELD_OUT:
        ids = torch.tensor([[*(prompt + completion).encode(), tiny_models.EOS]])
        labels = ids.masked_fill(torch.arange(ids.numel()) < len(prompt), -100)
        total += model(ids, labels=labels).loss.item() * (len(completion) + 1)
        count += len(completion) + 1
    return pytest.approx(total / count, abs=1e-4)


@pytest.fixture(scope="module")
def job(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("data")
    return {
        "model": model_folder("gpt_neo"),
        "data": write(folder / "training.jsonl", TRAINING),
        "eval_data": write(folder / "held_out.jsonl", HELD_OUT),
        "output": "run",
        "precision": "float32",
        "dropout": 0.1,
        "sequence_length": 32,
        "batch_size": 4,
        "steps": 7,
        "learning_rate": 3e-3,
        "tensorboard": True,
    }


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return podtune.finetune(**{**job, "output": folder}, save_every=3, keep_checkpoints=3)


def logged(run="run"):
    """Every scalar in the files, including any that TensorBoard would hide as stale."""
    files = sorted(Path(run, "tensorboard").glob("events.*"))
    events = [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]
    scalars = [(v.tag, e.step, v.simple_value) for e in events for v in e.summary.value]
    return sorted(scalar for scalar in scalars if "second" not in scalar[0])


def test_it_comes_before_each_epoch_and_at_the_end_and_agrees_with_transformers(job, unbroken):
    run = unbroken.model.parent
    found = {line["step"]: line["eval_loss"] for line in metrics(run) if "eval_loss" in line}
    assert found == {n: loss_in_transformers(run / f"checkpoints/step-{n}") for n in (3, 6, 7)}
    assert unbroken.initial_eval_loss == loss_in_transformers(job["model"])
    assert unbroken.eval_loss == found[7] < unbroken.initial_eval_loss


def test_it_does_not_disturb_training_and_may_be_added_to_a_finished_run(job, unbroken, capsys):
    run = podtune.finetune(**{**job, "eval_data": None})
    assert (run.loss, run.initial_eval_loss, run.eval_loss) == (unbroken.loss, None, None)
    assert main(flags({**job, "resume": True})) == 0
    assert capsys.readouterr().out.startswith(f"Validation loss: {unbroken.eval_loss:.4f}.\n")


def test_it_survives_resumes_even_when_a_signal_cuts_it_short(job, unbroken, monkeypatch, capsys):
    score, calls = TrainingProgram.score, []

    def signal_in_the_first_batch_after_step_3(self, batch):
        calls.append(len(metrics()))
        if calls[-1] == 2:
            signal.raise_signal(signal.SIGTERM)
        return score(self, batch)

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(TrainingProgram, "score", signal_in_the_first_batch_after_step_3)
        podtune.finetune(**job)
    assert calls == [0, 0, 2] and "eval_loss" not in metrics()[2]
    assert Path("run/loss.png").read_bytes().startswith(b"\x89PNG")
    with signalled(6, signal.SIGINT, signal.SIGINT), pytest.raises(Interrupted):
        podtune.finetune(**job, resume=True)  # Steps 4 and 5 are logged, but not saved.
    stop({**job, "resume": True}, at=7)
    capsys.readouterr()

    assert main(flags({**job, "resume": True})) == 0
    summary = f"{unbroken.initial_eval_loss:.4f} before, {unbroken.eval_loss:.4f} after."
    assert capsys.readouterr().out.startswith(f"Validation loss: {summary}\nBest step: 7, the")
    assert metrics() == metrics(unbroken.model.parent)
    assert logged() == logged(unbroken.model.parent)


def test_a_resume_refuses_other_validation_data(job, unbroken):
    shutil.copytree(unbroken.model.parent, "run")
    other = write(Path("other.jsonl"), HELD_OUT[1:])
    with pytest.raises(podtune.InputError, match=r"eval_data='other\.jsonl' holds other examples"):
        podtune.finetune(**{**job, "eval_data": other}, resume=True)
    copy = write(Path("copy.jsonl"), HELD_OUT)
    run = podtune.finetune(**{**job, "eval_data": copy}, resume=True, eval_every=2)
    assert (run.initial_eval_loss, run.eval_loss) == (
        unbroken.initial_eval_loss,
        unbroken.eval_loss,
    )


def test_a_held_out_fraction_shares_no_prompt_with_training(job, monkeypatch, capsys):
    data = write(Path("data.jsonl"), [(p, c) for c in "123" for p in "abcdefghij"])
    seen = {"step": set(), "score": set()}
    methods = {name: getattr(TrainingProgram, name) for name in seen}
    for name in seen:

        def watched(self, batch, *rest, name=name):
            if len(metrics()) < 30:  # After the last step, some training rows are scored too.
                seen[name].update(batch.tokens[(batch.positions == 0) & (batch.segments > 0)])
            return methods[name](self, batch, *rest)

        monkeypatch.setattr(TrainingProgram, name, watched)
    own = {"data": data, "eval_data": None, "steps": 30, "learning_rate": 0.03, "dp": 2}
    podtune.finetune(**{**job, **own}, eval_fraction=0.2, eval_every=12)
    assert (len(seen["step"]), len(seen["score"]), seen["step"] & seen["score"]) == (8, 2, set())
    assert [line["step"] for line in metrics() if "eval_loss" in line] == [12, 24, 30]
    assert "\nEval   6 records" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("losses", "warning"),
    [
        ([3, 2, 2.09], ""),
        ([9, 0.21, 0.23], ""),
        ([3, 2, 2.2], "lowest after step 1 (2.0000)"),
        ([3, None, 4], "lowest before training (3.0000)"),
        ([3, 2, None], "not finite"),
    ],
)
def test_a_validation_loss_that_ends_badly_gets_a_warning(losses, warning, capsys):
    lines = [{"step": n, "skipped": False, "eval_loss": losses[n]} for n in (1, 2)]
    lines[0]["initial_eval_loss"] = losses[0]
    Path("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    review(Path())
    said = capsys.readouterr().err
    assert warning in said and bool(said) == bool(warning)


def test_tensorboard_gets_each_scalar_once(unbroken):
    run = unbroken.model.parent
    lines, scalars = metrics(run), logged(run)
    expected = {
        "train/loss": [(line["step"], line["loss"]) for line in lines],
        "eval/loss": [(0, unbroken.initial_eval_loss)]
        + [(n, lines[n - 1]["eval_loss"]) for n in (3, 6, 7)],
    }
    for tag, points in expected.items():
        found = [(step, pytest.approx(value)) for name, step, value in scalars if name == tag]
        assert found == points


def test_a_replacement_brings_its_own_log_and_plot_and_keeps_a_users(job, unbroken):
    shutil.copytree(unbroken.model.parent, "run")
    Path("run/tensorboard/notes.txt").touch()
    podtune.finetune(**{**job, "steps": 1}, overwrite=True)
    assert {step for _, step, _ in logged()} == {0, 1}
    assert len(os.listdir("run/tensorboard")) == 2
    assert Path("run/loss.png").read_bytes() != (unbroken.model.parent / "loss.png").read_bytes()


def test_a_resume_replaces_a_log_that_has_the_name_of_an_older_version(job, unbroken):
    shutil.copytree(unbroken.model.parent, "run")
    (log,) = Path("run/tensorboard").iterdir()
    old = log.rename(log.with_name("events.out.tfevents.1700000000.123456.podtune"))
    podtune.finetune(**job, resume=True)
    assert not old.exists() and logged() == logged(unbroken.model.parent)


def test_without_the_package_tensorboard_is_refused_before_anything_is_written(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(podtune.InputError, match="pip install tensorboard"):
        podtune.finetune(**job)
    assert not os.listdir()


@pytest.mark.slow
def test_two_processes_validate_and_resume_lora_as_one_does(job):
    job = {**job, "dropout": 0, "lora_rank": 2, "tp": 2, "dp": 2}
    expected = podtune.finetune(**{**job, "output": "alone"})
    stop(job, at=3)
    run = podtune.finetune(**job, instances=2, resume=True)
    assert (run.adapter, run.initial_eval_loss) == (Path("run/adapter"), expected.initial_eval_loss)
    assert metrics() == [pytest.approx(line, abs=1e-4) for line in metrics("alone")]


def test_validation_data_in_the_training_folder_gets_a_warning(tmp_path, capsys):
    (tmp_path / "texts").mkdir()
    for name in ("learnt.txt", "held.txt"):
        (tmp_path / "texts" / name).write_text(f"The words of {name}")
    job = {"eval_data": tmp_path / "texts/held.txt", "output": tmp_path / "out", "dry_run": True}
    for data, is_leak in (("texts", True), ("texts/learnt.txt", False)):
        podtune.finetune(model="tiny", data=tmp_path / data, **job)
        assert ("held.txt too, so the model is validated" in capsys.readouterr().err) == is_leak
