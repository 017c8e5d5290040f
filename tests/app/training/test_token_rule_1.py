"""token_rule_1/ has what the release wrote, with a tokenizer that adds a start token.

Its prompts end in a space, which the tokenizer joins to the answer.
"""

import json
import shutil
from pathlib import Path

import pytest
import transformers

import podtune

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
