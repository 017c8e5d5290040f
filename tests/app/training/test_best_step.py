"""`best/`, `--patience` and callbacks, in runs whose validation loss falls and then rises."""

import json
import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from watched_runs import checkpoints, flags, metrics, signalled, snapshot, stop

import podtune
from podtune.cli import main
from podtune.errors import Interrupted
from podtune.training.validations import Validations

WEIGHTS = "model.safetensors"
BEST, STEPS = 5, 9


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for name, words in {"data": ["abab", "abba"], "eval_data": ["baab", "abc"]}.items():
        rows = (json.dumps({"prompt": "x", "completion": word}) for word in words)
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    return {
        **{name: folder / f"{name}.jsonl" for name in ("data", "eval_data")},
        "model": "tiny",
        "output": "run",
        "precision": "float32",
        "sequence_length": 16,
        "steps": STEPS,
        "eval_every": 1,
        "batch_size": 1,
        "schedule": "constant",
        "learning_rate": 0.02,
    }


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    """It has a checkpoint of every step, and a callback that only listens."""
    own = {"output": tmp_path_factory.mktemp("unbroken"), "keep_checkpoints": STEPS}
    heard = []
    run = podtune.finetune(**{**job, **own}, save_every=1, callback=lambda x: heard.append(x) or 1)
    folder = run.model.parent
    assert [{**line, "tokens_per_second": 0} for line in heard] == metrics(folder)
    assert np.argmin([line["eval_loss"] for line in heard]) + 1 == BEST
    return run


def weights_at(unbroken, step):
    return (unbroken.model.parent / f"checkpoints/step-{step}" / WEIGHTS).read_bytes()


def weights(result):
    return Path("run", result, WEIGHTS).read_bytes()


def test_best_is_the_step_with_the_lowest_loss_and_the_model_is_the_last(job, unbroken):
    assert (unbroken.best_step, unbroken.steps, unbroken.stopped_by) == (BEST, STEPS, None)
    assert (unbroken.best / WEIGHTS).read_bytes() == weights_at(unbroken, BEST)
    assert (unbroken.model / WEIGHTS).read_bytes() == weights_at(unbroken, STEPS)
    score = podtune.evaluate(model=unbroken.best, data=job["eval_data"], precision="float32")
    assert score.loss == pytest.approx(unbroken.best_eval_loss, abs=1e-5)
    assert unbroken.best_eval_loss < unbroken.eval_loss


def test_a_resume_from_an_earlier_checkpoint_takes_back_the_later_best(job, unbroken):
    sparse = {**job, "eval_every": 2, "save_every": 3, "resume": True}
    with signalled(5, signal.SIGINT, signal.SIGINT), pytest.raises(Interrupted):
        podtune.finetune(**sparse)
    assert weights("best") == weights_at(unbroken, 4) and checkpoints() == ["best-2", "step-3"]
    stop({**sparse, "eval_every": 50}, at=4)  # This time, step 4 is not validated.
    assert weights("best") == weights_at(unbroken, 2) and checkpoints() == ["step-3", "step-4"]


def test_a_best_is_written_again_if_the_checkpoint_has_it_and_else_is_not_claimed(
    job, unbroken, capsys
):
    shutil.copytree(unbroken.model.parent, "run")
    job, model = {**job, "resume": True, "keep_checkpoints": STEPS}, snapshot("run/model")
    os.truncate(f"run/best/{WEIGHTS}", 100)
    assert main(flags(job)) == 0
    out, err = capsys.readouterr()
    assert "It was not kept." in out and "--model run/model" in out
    assert f"best/{WEIGHTS} is missing or damaged" in err and snapshot("run/model") == model

    for step in range(BEST + 1, STEPS + 1):
        shutil.rmtree(f"run/checkpoints/step-{step}")
    run = podtune.finetune(**{**job, "steps": BEST})
    assert run.best == Path("run/best") and weights("best") == weights_at(unbroken, BEST)


def test_patience_ends_a_run_for_good_until_it_is_raised(job, unbroken, capsys):
    job = {**job, "resume": True, "patience": 2}
    stop(job, at=BEST + 2)  # Its last validation is cut short, so it does not yet know.
    assert main(flags(job)) == 0
    out, err = capsys.readouterr()
    assert out.startswith(f"Stopped after step {BEST + 2}: 2 validations in a row had no lower")
    assert f"Best step: {BEST}, with a validation loss of {unbroken.best_eval_loss:.4f}. " in out
    assert "It is in run/best." in out and "--model run/best" in out
    assert "xact match" not in out + err
    assert weights("model") == weights_at(unbroken, BEST + 2)

    for _ in range(2):
        before = snapshot("run/model"), metrics()
        run = podtune.finetune(**{**job, "patience": 3})
        assert (run.steps, run.stopped_by, run.best_step) == (BEST + 3, "patience", BEST)
    assert (snapshot("run/model"), metrics()) == before
    assert "To go on, raise patience." in capsys.readouterr().err
    assert metrics() == metrics(unbroken.model.parent)[: BEST + 3]
    assert weights("best") == weights_at(unbroken, BEST)


@pytest.mark.parametrize(
    ("initial", "losses", "best", "without_gain"),
    [
        (9, [3, 2, 2, 4], 2, 2),
        (9, [3, 4, 2], 3, 0),
        (1, [3, 2], 2, 2),
        (None, [None, 3, None], 2, 1),
        (9, [None], None, 1),
    ],
)
def test_a_tie_or_a_loss_that_is_not_finite_is_no_gain(initial, losses, best, without_gain):
    lines = [{"step": step, "eval_loss": loss} for step, loss in enumerate(losses, 1)]
    lines[0]["initial_eval_loss"] = initial
    found = Validations([*lines, {"step": len(lines) + 1}])
    assert (found.best_step, found.without_gain) == (best, without_gain)


def test_a_callback_that_raises_loses_nothing_and_one_that_stops_finishes(job, unbroken, capsys):
    job = {**job, "eval_every": 3, "resume": True, "quiet": True}
    with pytest.raises(ZeroDivisionError):
        podtune.finetune(**job, callback=lambda line: 1 / (line["step"] - 2))
    assert checkpoints() == ["step-2"] and not Path("run/model").exists()

    run = podtune.finetune(**job, callback=lambda line: np.int64(line["step"]) == 4)
    assert (run.steps, run.stopped_by, run.best_step) == (4, "callback", 4)
    assert run.eval_loss == metrics(unbroken.model.parent)[3]["eval_loss"]
    assert weights("model") == weights("best") == weights_at(unbroken, 4)
    assert podtune.finetune(**job, callback=pytest.fail) == run

    assert podtune.finetune(**{**job, "steps": 5}).stopped_by is None
    assert weights("model") == weights_at(unbroken, 5)
    said = capsys.readouterr()
    assert not said.out and {line.split()[0] for line in said.err.splitlines()} == {
        "Warning:",
        "Saved",
    }


def test_evaluate_and_load_can_be_quiet(job, capsys):
    podtune.evaluate(model="tiny", data=job["data"], quiet=True)
    podtune.load("tiny", quiet=True).close()
    assert capsys.readouterr() == ("", "")
    podtune.evaluate(model="tiny", data=job["data"])
    assert "Model  tiny" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"callback": "print"}, "callback must be a function"),
        ({"eval_data": None, "eval_every": None, "patience": 1}, "patience has nothing to score"),
    ],
)
def test_what_could_do_nothing_is_refused(change, message, job):
    with pytest.raises(podtune.InputError, match=message):
        podtune.finetune(**{**job, **change})


def test_a_users_own_best_is_never_touched(job, unbroken):
    shutil.copytree(unbroken.model.parent, "run", ignore=shutil.ignore_patterns("best"))
    shutil.copytree("run/model", "run/best")
    mine, job = snapshot("run/best"), {**job, "steps": 1, "overwrite": True}
    with pytest.raises(podtune.InputError, match=r"best is in the way.*keep_best=False"):
        podtune.finetune(**job)
    run = podtune.finetune(**job, keep_best=False)
    assert (run.best, run.best_step) == (None, 1) and snapshot("run/best") == mine


@pytest.mark.parametrize(("rank", "bytes_each"), [(0, 2), (2, 4)])
def test_the_disk_estimate_allows_for_each_best_that_may_be_held(rank, bytes_each, job):
    job = {**job, "lora_rank": rank, "save_precision": "bfloat16", "keep_checkpoints": 3}
    plans = [podtune.plan(**job, keep_best=keeps) for keeps in (False, True)]
    without, with_best = (plan.needs["output"]["bytes"] for plan in plans)
    assert with_best - without == 3 * bytes_each * plans[0].trained_parameters


def test_with_lora_on_ipu_model_it_is_an_adapter_that_scores_as_it_was_validated(job):
    own = {"lora_rank": 2, "steps": 2, "learning_rate": 0.01, "device": "ipu_model", "tp": 2}
    run = podtune.finetune(**{**job, **own}, callback=lambda _: True)
    assert not (run.best / WEIGHTS).exists()
    score = podtune.evaluate(model=run.best, data=job["eval_data"], precision="float32")
    assert score.loss == pytest.approx(run.best_eval_loss, abs=1e-4)
    assert abs(run.best_eval_loss - run.initial_eval_loss) > 1e-2


@pytest.mark.slow
def test_in_two_processes_the_callback_stays_in_this_one(job, unbroken, capfd):
    job, heard = {**job, "tp": 2, "instances": 2, "resume": True, "quiet": True}, []

    def listen(line):
        heard.append((line["step"], threading.current_thread()))
        if line["step"] == 2:
            raise KeyError("mine")
        return line["step"] == BEST + 1

    with pytest.raises(KeyError, match="mine"):
        podtune.finetune(**job, callback=listen)
    run = podtune.finetune(**job, callback=listen)
    assert heard == [(step, threading.current_thread()) for step in range(1, BEST + 2)]
    assert (run.steps, run.stopped_by, run.best_step) == (BEST + 1, "callback", BEST)
    score = podtune.evaluate(model=run.best, data=job["eval_data"], precision="float32", quiet=True)
    assert score.loss == pytest.approx(unbroken.best_eval_loss, abs=1e-3)
    assert "Validation" not in capfd.readouterr().err
