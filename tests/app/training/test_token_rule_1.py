"""token_rule_1/ has what the release wrote, with a tokenizer that adds a start token.

Its prompts end in a space, which the tokenizer joins to the answer.
"""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import podtune
from podtune.atomic import digest

STORED = Path(__file__).with_name("token_rule_1")
EXPECTED = json.loads((STORED / "expected.json").read_text())


def logprobs(model):
    with podtune.load(model, precision="float32", max_new_tokens=3) as loaded:
        return pytest.approx(loaded.generate("hot is")[0].logprobs, abs=2e-5)


def untuned(folder):
    """The same weights and tokenizer, with no sign that podtune wrote them."""
    return shutil.copytree(STORED / "step-2", folder, ignore=shutil.ignore_patterns("checkpoint.*"))


def test_a_model_tuned_without_its_start_token_never_gets_one(tmp_path, capsys):
    assert EXPECTED["logprobs"] == logprobs(STORED / "step-2")
    assert "was tuned without a start token" in capsys.readouterr().err
    converted = podtune.convert(model=STORED / "step-2", output=tmp_path / "converted")
    assert EXPECTED["logprobs"] == logprobs(converted)
    assert transformers.AutoTokenizer.from_pretrained(converted).encode("a") == [3]


def test_any_other_model_gets_one(tmp_path):
    base = untuned(tmp_path / "base")
    assert EXPECTED["logprobs"] != logprobs(base)
    run = podtune.finetune(
        model=base, data=STORED / "pairs.jsonl", output=tmp_path / "run", steps=1, learning_rate=0
    )
    with podtune.load(run.model, precision="float32", max_new_tokens=3) as loaded:
        assert loaded.generate("hot is")[0].logprobs == logprobs(base)


def test_a_run_resumes_on_its_old_tokens_whatever_is_cached(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    untuned(tmp_path / "base")
    shutil.copytree(STORED / "step-2", "run/checkpoints/step-2")
    job = {"model": "base", "data": STORED / "pairs.jsonl", "precision": "float32"}
    podtune.evaluate(**job)  # It caches the tokens of the newest rule.
    job.update(output="run", resume=True, batch_size=1, learning_rate=1e-2, dropout=0.0)
    podtune.finetune(steps=4, **job)
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss"] for line in lines] == pytest.approx(
        EXPECTED["losses"], abs=2e-5
    )
    run = podtune.finetune(steps=5, **job)  # Its new checkpoints keep the rule too.
    assert transformers.AutoTokenizer.from_pretrained(run.model).encode("a") == [3]


@pytest.mark.parametrize(
    ("data", "files", "fingerprint"),
    [
        (
            "pairs.yaml",
            {"pairs.yaml": "- prompt: hot is\n  completion: up\n"},
            "558d0c0630125fa53d68bf181480c4363f724fc5622b1dec32762896952b6f6d",
        ),
        (
            "invalid.yaml",
            {"invalid.yaml": "- prompt: hot is: cold\n  completion: up\n"},
            "5fdd4313e5ec855bd1135f0253b39b83e028b72ddd7d858874ec7d8c96bbdb36",
        ),
        (
            "cells.csv",
            {"cells.csv": "prompt,completion\n[{'role':'user'}],[{'role':'ai'}]\n"},
            "5277b729cb27bbc539cf629f91e62cb0db25c5d9e90f11e20bbf289963ec1eac",
        ),
        (
            "splits",
            {"splits/train.txt": "hot is cold", "splits/test.txt": "up is down"},
            "66ed015c5787ceef2390c74aa2e863bdbb391b7ce1f0f7b7ba6eaf00782eb591",
        ),
    ],
    ids=["yaml", "invalid yaml", "messages in cells", "splits"],
)
def test_a_run_resumes_on_files_that_are_now_read_otherwise(
    tmp_path, monkeypatch, data, files, fingerprint
):
    """Each fingerprint is the one that the release recorded for the data."""
    monkeypatch.chdir(tmp_path)
    for name, content in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(content)
    untuned(tmp_path / "base")
    record = shutil.copytree(STORED / "step-2", Path("run/checkpoints/step-2")) / "checkpoint.json"
    content = json.loads(record.read_text())
    del content["sha256"]
    content["state"]["fingerprints"].update(data=fingerprint, eval_data=fingerprint)
    record.write_text(json.dumps({**content, "sha256": digest(content)}))

    job = {"model": "base", "data": data, "eval_data": data, "output": "run", "resume": True}
    podtune.finetune(steps=3, batch_size=1, learning_rate=1e-2, dropout=0.0, **job)
    first = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(EXPECTED["losses"][0])  # It did not start afresh.
