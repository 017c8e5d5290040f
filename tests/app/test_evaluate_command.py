"""`evaluate` beside Transformers, which sees each example alone and unpacked."""

import csv
import json
import math
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch

import podtune
from podtune.cli import main
from podtune.programs.scoring import ScoringProgram

ROOT = Path(__file__).resolve().parents[2]
LETTERS = list(b"abcdefgh")
ROW = 16


def random_text(random, count):
    return bytes(random.choice(LETTERS, count).tolist())


@torch.no_grad()
def likeliest(model, start, count):
    """As in training, a text that is longer than a row starts each row with no memory."""
    ids = list(start)
    for _ in range(count):
        context = ids[(len(ids) - 1) // ROW * ROW :]
        ids.append(int(model(torch.tensor([context])).logits[0, -1].argmax()))
    return bytes(ids)


def spoilt(text, *places):
    return bytes(ord("z") if at in places else byte for at, byte in enumerate(text))


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    """A model whose first choice is always a letter, and records that it gets right or nearly."""
    model, random = tiny_models.build("gptj"), np.random.RandomState(0)
    model.lm_head.bias.data[LETTERS] += 8
    records = []
    for number in range(14):
        prompt = random_text(random, random.randint(1, 7))
        answer = likeliest(model, prompt, random.randint(1, 9))[len(prompt) :]
        answer = spoilt(answer, random.randint(len(answer))) if number % 3 == 0 else answer
        records.append({"prompt": prompt.decode(), "completion": answer.decode()})
    texts = [likeliest(model, bytes([letter]), 40) for letter in LETTERS[:3]]
    texts = [texts[0], spoilt(texts[1], 40), spoilt(texts[2], 3, 20, 37)]
    folder = tmp_path_factory.mktemp("speller")
    for name, more in {"pairs": [], "all": [{"text": text.decode()} for text in texts]}.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records + more)))
    tiny_models.save(model, folder / "model")
    return model, folder


@torch.no_grad()
def reference(model, data, end=()):
    losses, matches = [], []
    for record in map(json.loads, data.read_text().splitlines()):
        prompt = list(record.get("prompt", "").encode())
        answer = [*record.get("completion", record.get("text")).encode(), *end]
        if model.config.is_encoder_decoder:
            labels = torch.tensor(answer)
            logits = model(torch.tensor([prompt]), labels=labels[None]).logits[0]
        else:
            ids, given = torch.tensor(prompt + answer), max(len(prompt), 1)
            logits = torch.cat([model(row[None]).logits[0] for row in ids[:-1].split(ROW)])
            logits, labels = logits[given - 1 :], ids[given:]
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
        matches.append(bool((logits.argmax(-1) == labels).all()))
    return {
        "examples": len(matches),
        "tokens": len(losses),
        "loss": pytest.approx(np.mean(losses), abs=1e-4),
        "perplexity": pytest.approx(math.exp(np.mean(losses)), rel=1e-4),
        "exact_match": np.mean(matches),
        "metrics": {},
    }


@pytest.mark.parametrize(
    ("data", "layout"),
    [
        ("all", {"tp": 1, "batch_size": 1}),
        ("all", {"tp": 3, "dp": 2, "batch_size": 5, "micro_batch_size": 2}),
        ("all", {"tp": 2, "dp": 3, "batch_size": 2, "device": "ipu_model"}),
        ("pairs", {"tp": 4, "batch_size": 100, "sequence_length": 64, "offload": "disk"}),
        ("pairs", {"tp": 2, "sequence_length": 23}),
        pytest.param("all", {"tp": 2, "dp": 2, "instances": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_loss_and_exact_match_are_those_of_transformers(speller, data, layout):
    model, folder = speller
    data = folder / f"{data}.jsonl"
    settings = {"sequence_length": ROW, "append_eos": False, "precision": "float32", **layout}
    found = podtune.evaluate(model=folder / "model", data=data, **settings)
    assert asdict(found) == reference(model, data)
    assert round(found.exact_match * found.examples) == {14: 9, 17: 10}[found.examples]


@pytest.mark.parametrize("family", ["gpt_neo", "gpt_neox", "gpt2", "codegen", "bart", "marian"])
def test_every_family_is_scored_without_its_dropout(speller, family, tmp_path, capsys):
    dropout = {"gpt2": {"resid_pdrop": 0.5}, "bart": {"dropout": 0.5}}.get(family, {})
    model, data = tiny_models.build(family, **dropout), speller[1] / "pairs.jsonl"
    paths = ["--model", str(tiny_models.save(model, tmp_path)), "--data", str(data)]
    assert main(["evaluate", *paths, "--tp", "2", "--precision", "float32", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == reference(model, data, [tiny_models.EOS])


@pytest.mark.parametrize(("quantize", "most"), [("int8", 0.05), ("int4", 0.5)])
def test_quantised_weights_move_the_loss_a_little(speller, quantize, most, capsys):
    model, data = speller[1] / "model", speller[1] / "pairs.jsonl"
    flags = f"--tp 2 --precision float32 --quantize {quantize} --json".split()
    assert main(["evaluate", "--model", str(model), "--data", str(data), *flags]) == 0
    out, err = capsys.readouterr()
    exact = reference(speller[0], data, [tiny_models.EOS])["loss"].expected
    assert 1e-5 < abs(json.loads(out)["loss"] - exact) < most
    assert f"in float32 with {quantize} weights" in err


@pytest.mark.slow
def test_under_torchrun_only_the_first_process_prints(speller):
    model, folder = speller
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = "-m podtune evaluate --tp 2 --precision float32 --device cpu --json"
    paths = ["--model", folder / "model", "--data", folder / "pairs.jsonl"]
    words = [sys.executable, *torchrun.split(), *command.split(), *paths]
    process = subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == reference(model, folder / "pairs.jsonl", [tiny_models.EOS])


def test_recorded_formats_apply_to_files_with_their_columns(speller, tmp_path, capsys):
    _, folder = speller
    pairs = [json.loads(line) for line in (folder / "pairs.jsonl").read_text().splitlines()]
    with (tmp_path / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("q", "a"), *(pair.values() for pair in pairs)])
    table = {"data": tmp_path / "table.csv", "precision": "float32"}
    formats = {"prompt_format": "{q}", "completion_format": "{a}"}
    lora = {"lora_rank": 2, "steps": 2, "learning_rate": 0.01, "output": tmp_path / "run"}
    run = podtune.finetune(model=folder / "model", **table, **formats, **lora)
    plain = podtune.evaluate(model=run.model, data=folder / "pairs.jsonl", precision="float32")
    assert podtune.evaluate(model=run.model, **table) == plain
    assert podtune.evaluate(model=run.adapter, **table).loss == pytest.approx(plain.loss, abs=1e-5)
    with pytest.raises(podtune.InputError, match="prompt_format="):
        podtune.evaluate(model=folder / "model", **table)

    capsys.readouterr()
    flags = f"--data {table['data']} --prompt_format {{a}} --completion_format {{q}}".split()
    assert main(["evaluate", "--model", str(run.model), *flags]) == 0
    tokens = sum(len(pair["prompt"]) + 1 for pair in pairs)
    assert f"Examples     14\nTokens       {tokens}\nLoss  " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--data missing.csv", "missing.csv"), ("--sequence_length 129", "at most 128")],
)
def test_bad_input_is_refused_before_any_weights_load(flags, message, monkeypatch, capsys):
    monkeypatch.setattr(ScoringProgram, "load", lambda *_: pytest.fail("Weights were loaded."))
    assert main(["evaluate", "--config", "tiny", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and message in err.split("Error: ")[1]


def test_a_huge_loss_is_strict_json_and_one_that_is_not_finite_is_an_error(
    speller, tmp_path, capsys
):
    model, data = tiny_models.build("gptj"), speller[1] / "pairs.jsonl"
    settings = {"data": data, "precision": "float32"}
    model.lm_head.bias.data[0] = 1e4
    found = podtune.evaluate(model=tiny_models.save(model, tmp_path / "huge"), **settings)
    flags = ["--model", str(tmp_path / "huge"), "--data", str(data), "--precision", "float32"]
    assert main(["evaluate", *flags, "--json"]) == 0
    assert (found.perplexity, json.loads(capsys.readouterr().out)["perplexity"]) == (math.inf, None)
    model.lm_head.bias.data[0] = math.nan
    with pytest.raises(podtune.RunError, match=r"not finite\. Its weights are damaged"):
        podtune.evaluate(model=tiny_models.save(model, tmp_path / "nan"), **settings)
