"""A result's README.md: its code runs as written, and it tells nothing private."""

import json
import re
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from watched_runs import snapshot

import podtune

SECRET = "zebra"
FORMAT = "```\n{{{q}}}'\\"  # Much that could end a string or a block.
ROWS = {
    "pairs": [{"q": f"{SECRET} {n}", "a": SECRET, "tag": "fine"} for n in range(4)],
    "chats": [
        {"messages": [{"role": role, "content": f"{SECRET}{n}"} for role in ("user", "assistant")]}
        for n in range(4)
    ],
}
FORMATS = {"prompt_format": FORMAT, "completion_format": " {a}", "skip_rows": f"tag={SECRET}"}


def train(folder, rows, **flags):
    data = folder / f"{SECRET}.jsonl"
    data.write_text("\n".join(map(json.dumps, ROWS[rows])))
    flags = {"steps": 2, "eval_fraction": 0.25, "eval_every": 1, "precision": "float32", **flags}
    flags.update(FORMATS if rows == "pairs" else {})
    return podtune.finetune(data=data, output=folder / SECRET, **flags)


def outputs_of_snippets(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    outputs, text = [], (folder / "README.md").read_text()
    capsys.readouterr()
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(block, names := {})
        outputs += [(names.get("prompt"), capsys.readouterr().out)] * ("model_name" in names)
    return outputs


@pytest.fixture(scope="module")
def lora(tmp_path_factory, model_folder):
    folder = tmp_path_factory.mktemp("lora")
    base = shutil.copytree(model_folder("gptj"), folder / f"{SECRET}-base")
    return train(folder, "pairs", model=base, lora_rank=2, learning_rate=0.01)


@pytest.mark.parametrize("result", ["model", "adapter", "best"])
def test_a_card_has_the_format_and_results_and_nothing_private(result, lora, monkeypatch, capsys):
    folder = getattr(lora, result)
    card = ModelCard.load(folder / "README.md")
    assert card.data.library_name == ("transformers" if result == "model" else "peft")
    assert card.data.base_model is None
    assert SECRET not in card.content and not re.search(r"/\w", card.content)
    loss = lora.best_eval_loss if result == "best" else lora.eval_loss
    assert f"| Loss | {lora.initial_eval_loss:.4f} | {loss:.4f} |" in card.text
    assert "| `lora_rank` | 2 |" in card.text and f"prompt_format = {FORMAT!r}" in card.text
    ours, theirs = outputs_of_snippets(folder, monkeypatch, capsys)
    assert ours == theirs and ours[0] == "```\n{<q>}'\\" and ours[1].strip()


@pytest.mark.parametrize(("family", "rows"), [("tiny", "chats"), ("bart", "pairs")])
def test_the_code_suits_the_model(family, rows, model_folder, tmp_path, monkeypatch, capsys):
    run = train(tmp_path, rows, model=family if family == "tiny" else model_folder(family))
    ours, theirs = outputs_of_snippets(run.model, monkeypatch, capsys)
    assert ours == theirs and ours[1].strip()
    assert SECRET not in (run.model / "README.md").read_text()


def test_an_edited_card_is_no_damage_and_outlives_its_weights(lora, capsys):
    shutil.copytree(lora.model.parent, "run")
    job = {"config": "run/settings.yaml", "output": "run", "resume": True}
    Path("run/model/README.md").write_text("mine")
    edited = snapshot("run/model")
    podtune.finetune(**job)
    assert snapshot("run/model") == edited and "README.md" not in capsys.readouterr().err
    podtune.finetune(**job, steps=3)
    assert "model/README.md is not as podtune wrote it" in capsys.readouterr().err
    assert Path("run/model/README.md").read_text() == "mine"
    assert "after step 3" in Path("run/adapter/README.md").read_text()


@pytest.mark.slow
def test_a_base_on_the_hub_is_named_with_its_commit(downloaded, tmp_path, monkeypatch, capsys):
    name = downloaded("distilbert/distilgpt2")
    run = train(tmp_path, "pairs", model=name, lora_rank=1, sequence_length=32, steps=1)
    commit = json.loads((run.adapter / "adapter_config.json").read_text())["revision"]
    for folder, relation in ((run.model, "finetune"), (run.adapter, "adapter")):
        card = ModelCard.load(folder / "README.md")
        assert (card.data.base_model, card.data.base_model_relation) == (name, relation)
        assert f"revision `{commit}`" in card.text
