"""`podtune compare`, on the release's run folders and on edited copies of them."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from compatibility import cases
from compatibility.cases import STORED
from watched_runs import metrics

import podtune
from podtune.cli import main
from podtune.training.plot import draw_comparison

ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture(autouse=True)
def runs(in_empty_folder):
    for name in ("full", "lora"):
        shutil.copytree(STORED / name, name)


@pytest.fixture
def undrawn():
    """A picture of the user's is in the way, which also spares the time of drawing."""
    Path("comparison.png").write_text("mine")
    yield
    assert Path("comparison.png").read_text() == "mine"


def edit(file, old, new):
    assert old in Path(file).read_text()
    Path(file).write_text(Path(file).read_text().replace(old, new))


def rows(table):
    return {line.split("  ")[0]: line.split()[-2:] for line in table.splitlines()}


def test_the_command_names_the_winner_and_draws_without_pytorch(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [sys.executable, "-X", "importtime", "-m", "podtune", "compare", "lora", "full/"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert "matplotlib" in imported and not imported & {"torch", "transformers"}

    losses = {
        run: [line["eval_loss"] for line in metrics(run) if "eval_loss" in line]
        for run in ("lora", "full")
    }
    table = rows(process.stdout)
    assert table["Best eval loss"] == [f"{min(each):.4f}" for each in losses.values()]
    assert table["Last eval loss"] == [f"{each[-1]:.4f}" for each in losses.values()]
    assert table["--lora_rank"] == ["2", "0"] and table["Steps"] == ["6", "6"]
    assert not {"--output", "--seed", "Best eval exact match"} & set(table)
    assert f"\n{min(losses, key=lambda run: min(losses[run]))} had the lowest" in process.stdout
    assert Path("comparison.png").read_bytes().startswith(b"\x89PNG")


def test_a_new_run_differs_from_an_old_one_only_where_it_was_told_to(tmp_path):
    paths = {"model": cases.write_model(cases.RUN_BASE, tmp_path / "base"), "output": "new"}
    run = podtune.finetune("full/settings.yaml", data=cases.write_data(tmp_path), steps=2, **paths)
    found = podtune.compare(run, "full", plot="plots/both.png")
    new, old = found.runs
    assert set(new["settings"]) == {"model", "steps"} and found.winner == "full"
    assert (new["best_folder"], old["best_folder"]) == (str(run.best), None)
    assert (new["best"]["eval_loss"], new["last"]["loss"]) == (run.best_eval_loss, run.loss)
    assert found.plot.is_file() and "<img" in found._repr_html_() and str(found) == found.table


def test_data_that_was_edited_between_two_runs_shows(undrawn):
    for name in "ab":
        Path("data.txt").write_text(f"Version {name}")
        podtune.finetune(model="tiny", data="data.txt", output=name, steps=1, sequence_length=16)
    found = podtune.compare("a", "b")
    assert len(set(rows(found.table)["Data checksum"])) == 2 and found.winner is None


def test_unfinished_runs_give_what_they_have(undrawn, capsys):
    shutil.copytree("full", "begun", ignore=shutil.ignore_patterns("checkpoints", "model"))
    Path("begun/metrics.jsonl").write_text("")
    shutil.rmtree("lora/checkpoints/step-6")  # Its model is no longer that of its last step.
    lines = Path("lora/metrics.jsonl").read_text().splitlines()
    Path("lora/metrics.jsonl").write_text("\n".join([*lines[:3], lines[3][:30]]))
    shutil.rmtree("full/checkpoints")
    assert main(["compare", "--json", "full", "lora", "begun"]) == 0
    out, err = capsys.readouterr()
    found = json.loads(out)
    states = [(run["finished"], run["steps"], run["best_step"]) for run in found["runs"]]
    assert states == [(True, 6, 6), (False, 3, 2), (False, 0, None)]
    last = found["runs"][1]["last"]
    assert last["eval_loss"] == json.loads(lines[1])["eval_loss"]
    assert last["loss"] == json.loads(lines[2])["loss"]
    assert found["plot"] is None and "podtune did not write it" in err
    assert "3, unfinished" in podtune.compare("lora", "begun").table


def test_losses_on_other_examples_name_no_winner(undrawn, capsys):
    other = podtune.finetune("tiny", output="other", steps=1, tp=1, eval_fraction=0.2)
    assert podtune.compare("full", other).winner is None
    shutil.rmtree("lora/checkpoints")
    assert podtune.compare("full", "lora").winner
    edit("lora/settings.yaml", "seed: 42", "seed: 1")
    assert podtune.compare("full", "lora").winner is None
    assert capsys.readouterr().err.count("were validated on different examples") == 2


def test_any_score_of_a_line_is_shown_and_dpo_compares_only_at_one_beta(undrawn):
    for run, accuracy in (("full", 0.5), ("lora", 0.75)):
        edit(f"{run}/metrics.jsonl", '"eval_exact_match": 0.0', f'"eval_accuracy": {accuracy}')
        edit(f"{run}/metrics.jsonl", '"grad_norm"', '"margin": 2, "grad_norm"')
    found = podtune.compare("full", "lora")
    assert rows(found.table)["Best eval accuracy"] == ["50.0%", "75.0%"] and found.winner
    assert rows(found.table)["Last train margin"] == ["2.0000"] * 2
    edit("lora/settings.yaml", "seed:", "dpo_beta: 0.5\nseed:")
    assert podtune.compare("full", "lora").winner is None


def test_many_runs_take_a_row_each(undrawn):
    names = [str(shutil.copytree("full", f"a-long-name-{n}")) for n in range(9)]
    assert [line.split()[0] for line in podtune.compare(*names).table.splitlines()][1:] == names


def test_each_run_has_its_curves_and_its_name_in_the_plot():
    runs = {"_a $\\x$": metrics("full"), "b": [{"step": 1, "loss": 2.5}]}
    figure = draw_comparison(runs)
    figure.draw_without_rendering()
    training, validation = ([line.get_xydata().tolist() for line in x.lines] for x in figure.axes)
    assert training == [[[line["step"], line["loss"]] for line in run] for run in runs.values()]
    curve, star = validation
    assert [step for step, _ in curve] == [0, 2, 4, 6] and star == [min(curve, key=lambda p: p[1])]
    assert len(figure.legends[0].texts) == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give the folders of some runs"),
        (["full", "missing"], "missing does not exist"),
        (["full/model"], "has no settings.yaml. Did you mean full?"),
        (["."], "Did you mean full lora?"),
        (["full", "--plot", "a.pdf"], "must end in .png"),
        (["lora"], "lora/metrics.jsonl is not as podtune wrote it"),
    ],
)
def test_bad_input_gets_one_line(words, message, capsys):
    edit("lora/metrics.jsonl", '"step": 2', '"step": "two"')
    assert main(["compare", *words]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1) and message in err
