import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_models
import torch
import transformers
from safetensors.torch import load_file

import podtune
from podtune.cli import main
from podtune.programs.training import StepResult, TrainingProgram

ROOT = Path(__file__).resolve().parents[3]
TINY = ["finetune", "--config", "tiny", "--output", "run"]


def write_data(*records):
    Path("data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return "data.jsonl"


def metrics(run="run"):
    return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def losses(run="run"):
    return [line["loss"] for line in metrics(run)]


def snapshot():
    return {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_the_tiny_preset_learns_offline_and_its_last_line_shows_it():
    options = {"env": {**os.environ, "HF_HUB_OFFLINE": "1"}, "capture_output": True, "text": True}
    script = [sys.executable, ROOT / "run_finetune.py", "--config", "tiny"]
    tuned = subprocess.run(script, **options)
    assert tuned.returncode == 0, tuned.stderr
    assert "100 updates" in tuned.stderr
    assert "Step 100/100  loss 0.0" in tuned.stderr
    assert "\x1b" not in tuned.stderr and "Warning" not in tuned.stderr
    tried = subprocess.run(tuned.stdout.splitlines()[-1], shell=True, **options)
    assert tried.stdout.endswith(" Lima\n"), tried.stderr


def test_the_tiny_preset_runs_on_the_ipu_model(capsys):
    preset = ["--config", "tiny", "--device", "ipu_model"]
    assert main(["finetune", *preset, "--steps", "8"]) == 0
    assert "--tp 2 --device ipu_model" in capsys.readouterr().out
    assert losses("runs/tiny")[-1] < losses("runs/tiny")[0] - 1
    assert main(["generate", *preset, "--model", "runs/tiny/model", "--prompt", "C", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"]


def test_the_closing_command_is_quoted_for_a_shell(capsys):
    prompt = '- it\'s "$HOME" `a`\n[b]!'
    data = write_data(
        {"prompt": "\x1b[2J", "completion": "a"}, {"prompt": prompt, "completion": "b"}
    )
    assert main([*TINY, "--data", data, "--steps", "1", "--output", "my run"]) == 0
    words = shlex.split(capsys.readouterr().out.split("\n", 1)[1])
    assert main([*words[words.index("generate") :], "--json", "--max_new_tokens", "1"]) == 0
    assert json.loads(capsys.readouterr().out)["prompt"] == prompt


def test_a_model_that_pads_with_its_end_token_learns_to_stop():
    tokenizer = tiny_models.tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.save_pretrained("padded")
    answers = {"a?": " y", "bb?": " perhaps not", "c?": " never"}
    data = write_data(*({"prompt": p, "completion": a} for p, a in answers.items()))
    run = podtune.finetune("tiny", tokenizer="padded", data=data, sequence_length=20, steps=50)
    with podtune.load(run.model, precision="float32") as model:
        results = model.generate(list(answers), max_new_tokens=30)
    assert [(r.text, r.finish_reason) for r in results] == [(a, "eos") for a in answers.values()]
    assert metrics("runs/tiny")[0]["tokens"] == sum(len(p + a) + 1 for p, a in answers.items())


@pytest.mark.parametrize("size", [20, 150])
def test_a_corpus_of_about_one_row_is_trained_whole(size):
    model = tiny_models.build("gptj", max_position_embeddings=128)
    text = ("the quick brown fox " * 8)[:size]
    run = podtune.finetune(
        model=tiny_models.save(model, Path("base")),
        data=write_data({"text": text}),
        output="run",
        precision="float32",
        dropout=0,
    )
    ids = torch.tensor([*text.encode(), tiny_models.EOS])
    logits = torch.cat([model(piece[None]).logits[0] for piece in ids[:-1].split(128)])
    expected = torch.nn.functional.cross_entropy(logits, ids[1:]).item()
    assert (run.steps, run.settings.sequence_length, run.loss) == (3, 128, losses()[-1])
    assert losses()[0] == pytest.approx(expected, abs=1e-4)
    assert [line["tokens"] for line in metrics()] == [size + 1] * 3


def test_saved_settings_repeat_a_run_from_another_directory(model_folder):
    shutil.copytree(model_folder("gpt_neo"), "base")
    data = write_data(*({"text": f"{n} squared is {n * n}"} for n in range(20)))
    first = podtune.finetune(model="base", data=data, output="run", epochs=1, dropout=0.1)
    os.chdir("run")
    podtune.finetune("settings.yaml", output="../again")
    podtune.finetune("settings.yaml", output="../other", seed=1)
    assert len(losses(".")) == first.steps == 2
    assert losses(".") == losses("../again") != losses("../other")


def test_overwrite_can_continue_from_the_model_that_it_replaces():
    assert main([*TINY, "--steps", "8"]) == 0
    before = losses()
    again = ["--model", "run/model", "--overwrite", "true", "--save_precision", "bfloat16"]
    assert main([*TINY, "--steps", "2", *again]) == 0
    assert len(losses()) == 2 and losses()[0] < before[-1]
    assert {t.dtype for t in load_file("run/model/model.safetensors").values()} == {torch.bfloat16}


def test_a_dry_run_shows_the_data_and_its_cuts_and_writes_nothing(capsys):
    data = write_data(
        {"prompt": "0123456789:", "completion": " yes"},
        {"prompt": "a", "completion": "b" * 20},
        {"text": "c" * 20},
        {"text": ""},
    )
    flags = ["--data", data, "--sequence_length", "8", "--epochs", "1", "--dry_run", "true"]
    assert main([*TINY, *flags]) == 0
    out, err = capsys.readouterr()
    assert 'Given  "89:"\nLearns " yes<|endoftext|>"' in out
    assert "3 records in 5 pieces: 37 tokens, 32 of them supervised" in out
    assert "skipped 1 empty row" in out and "3 updates of 2 rows (1 epoch)" in out
    for warning in ("start of 1 prompt", "end of 1 answer", "Only 3 updates"):
        assert warning in err
    assert os.listdir() == [data]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.jsonl", "no file or folder missing.jsonl"),
        ("--data empty.jsonl", "empty.jsonl is empty"),
        ("--data broken.jsonl", "broken.jsonl, line 2: not valid JSON"),
        ("--data blank.jsonl --append_eos false", "blank.jsonl has nothing to learn"),
        ("--model ./no/such/model", "./no/such/model"),
        ("--model bert", "bert"),
        ("--model weightless", "weightless has no"),
        ("--learning_rat 1", "Did you mean --learning_rate?"),
        ("--eval_data missing.csv", "missing.csv"),
        ("--lora_rank 2 --lora_targets q_prj", "q_proj"),
        ("--tp 5", "tp"),
        ("--device ipu_hw", "ipu_model"),
        ("--sequence_length 129", "at most 128"),
        ("--output old --overwrite false", "old holds another run"),
        ("--output bert", "bert holds other files"),
    ],
)
@pytest.mark.parametrize("output", ["new", "old"])
def test_bad_input_gets_one_message_and_changes_nothing(
    flags, message, output, finished_run, capsys
):
    shutil.copytree(finished_run, "old")
    Path("empty.jsonl").touch()
    Path("blank.jsonl").write_text('{"text": "a"}')
    Path("broken.jsonl").write_text('{"text": "a"}\n{"text": b}')
    for name in ("bert", "weightless"):
        shutil.copytree(finished_run / "model", name, ignore=shutil.ignore_patterns("model.*"))
    transformers.BertConfig().save_pretrained("bert")
    before = snapshot()
    capsys.readouterr()
    assert main([*TINY, "--output", output, "--overwrite", "true", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert (out, err.count("Error: ")) == ("", 1)
    assert message in err.split("Error: ")[1]
    assert snapshot() == before


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return podtune.finetune("tiny", steps=1, output=tmp_path_factory.mktemp("run")).model.parent


def test_a_skipped_step_is_reported_and_the_run_goes_on(monkeypatch, capsys):
    step = TrainingProgram.step

    def overflow_once(self, batch, number, rate):
        return StepResult(1.5, math.inf, True) if number == 2 else step(self, batch, number, rate)

    monkeypatch.setattr(TrainingProgram, "step", overflow_once)
    run = podtune.finetune("tiny", output="run", steps=3)
    assert run.skipped_steps == 1
    assert [line["skipped"] for line in metrics()] == [False, True, False]
    assert metrics()[1]["grad_norm"] is None
    assert "Skipped step 2" in capsys.readouterr().err


@pytest.mark.parametrize(("steps", "last"), [(1000, 26), (4, 4), (1, 1)])
def test_a_run_that_diverges_ends_with_advice_and_no_model(capsys, steps, last):
    flags = f"--learning_rate 1e30 --warmup_steps 0 --steps {steps} --tp 1"
    assert main([*TINY, *flags.split()]) == 1
    assert "Lower --learning_rate" in capsys.readouterr().err
    assert [line["skipped"] for line in metrics()] == [False] + [True] * (last - 1)
    assert not Path("run/model").exists() and not list(Path("run").glob("checkpoints/*"))
    assert Path("run/loss.png").exists()


def test_a_weight_that_the_last_update_ruins_is_not_saved_even_if_no_loss_shows_it(monkeypatch):
    tensors = TrainingProgram.tensors

    def with_an_unused_row_ruined(self, kind):
        for name, tensor in tensors(self, kind):
            if name == "transformer.wte.weight" and len(metrics()) == 2:
                tensor[200, 0] = math.nan
            yield name, tensor

    monkeypatch.setattr(TrainingProgram, "tensors", with_an_unused_row_ruined)
    with pytest.raises(podtune.RunError, match=r"^Stopped at step 2.*wte.weight is no longer"):
        podtune.finetune("tiny", output="run", steps=2, save_every=1, tp=1)
    assert os.listdir("run/checkpoints") == ["step-1"] and not Path("run/model").exists()


def test_the_mnli_preset_learns_its_labels_and_evaluate_reports_accuracy(capsys):
    labels = {"So.": "entailment", "No.": "contradiction", "Eh?": "neutral"}
    rows = [{"sentence1": "It is.", "sentence2": h, "gold_label": g} for h, g in labels.items()]
    undecided = {**rows[0], "gold_label": "-"}
    small = "--model tiny --tp 2 --dp 1 --device cpu --precision float32 --sequence_length 64"
    schedule = "--steps 60 --batch_size 3 --warmup_steps 5 --learning_rate 1e-2 --lora_rank 0"
    words = f"finetune --config mnli {small} {schedule} --output run".split()
    assert main([*words, "--data", write_data(*rows, undecided)]) == 0
    out, err = capsys.readouterr()
    assert out.endswith("--prompt 'mnli hypothesis: So. premise: It is. target:'\n")
    assert "skipped 1 row" in err

    data = write_data(*rows, undecided, {**rows[0], "gold_label": "neutral"})
    preset = podtune.evaluate("mnli", model="run/model", data=data, tp=1, dp=1, sequence_length=64)
    recorded = podtune.evaluate(model="run/model", data=data)
    assert [(each.examples, each.exact_match) for each in (preset, recorded)] == [(4, 0.75)] * 2


def test_an_encoder_decoder_goes_through_every_command(model_folder):
    answers = {"abc": "cba", "hello": "olleh", "xy": "yx"}
    data = write_data(*({"prompt": p, "completion": a} for p, a in answers.items()))
    shared = {"data": data, "tp": 2, "precision": "float32", "sequence_length": 16}
    own = {"from_scratch": True, "steps": 40, "learning_rate": 1e-2, "batch_size": 1}
    run = podtune.finetune(
        model=model_folder("bart"), output="run", eval_data=data, **shared, **own
    )
    assert metrics()[0]["tokens"] == sum(len(p + a) + 1 for p, a in answers.items())
    assert (run.initial_eval_exact_match, run.eval_exact_match) == (0, 1)
    measured = podtune.evaluate(model=run.model, **shared)
    assert measured.loss == pytest.approx(run.eval_loss, abs=1e-5)
    with podtune.load(run.model, precision="float32") as model:
        results = model.generate(list(answers), max_new_tokens=8)
    assert [result.text for result in results] == list(answers.values())
