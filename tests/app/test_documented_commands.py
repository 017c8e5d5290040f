"""Runs the commands and the Python of the README and the guides, in order, as they are written."""

import csv
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import podtune
from podtune.cli import main

pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
SET_UP = ("make", "pip", "git", "cd", ".", "source")  # Other tests and CI run these.
# Output that is the same on every machine.
EXACT = ("Given", "Learns", "Data", "Eval", "Length", "Cut", "Rows", "Run", "Examples", "Tokens")


@pytest.fixture
def follow(tmp_path, monkeypatch, capfd):
    """Maps a page to all that it prints. A command that an earlier page ran is not run again."""
    for name in ("examples", "run_finetune.py", "run_inference.py"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    outputs, servers = {}, ExitStack()

    def serve(words):
        server = servers.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True))
        servers.callback(server.terminate)
        return next(line for line in server.stderr if "http://127.0.0.1:8000" in line)

    def run(line):
        words = tuple(shlex.split(line, comments=True))
        if words[:2] == ("podtune", "serve") and words not in outputs:
            outputs[words] = serve(words)
        if words and words[0] not in SET_UP and words not in outputs:
            is_plain = words[0] == "podtune" and not {"|", "<", ">", "&&"} & set(words)
            status = main(words[1:]) if is_plain else subprocess.call(line, shell=True)
            outputs[words] = "".join(capfd.readouterr())
            assert status == 0, f"{line}\n{outputs[words]}"
        return outputs.get(words, "")

    def follow(page):
        names, printed = {}, []
        text = (ROOT / page).read_text()
        for language, block in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            if language == "sh":
                printed.append("".join(map(run, block.replace("\\\n", "").splitlines())))
            elif language == "python":
                exec(compile(block, page, "exec"), names)
                printed.append(capfd.readouterr().out)
            elif language == "text":
                for line in block.splitlines():
                    assert not line.startswith(tuple(f"{x} " for x in EXACT)) or line in printed[-1]
        return printed

    with servers:
        yield follow


def test_the_tutorial_and_the_readme(follow, downloaded):
    downloaded("distilbert/distilgpt2")
    *commands, ours, transformers, peft = follow("docs/tutorial.md")
    before, after = map(int, re.findall(r"\((\d+) of 24\)", "".join(commands)))
    assert before == 0 and after >= 16
    printed = "".join(commands)
    assert "runs/tickets had the lowest" in printed and re.search(r'"text": ?" billing"', printed)
    assert ours == transformers == peft == " billing\n"
    assert_measured_as_in_transformers("runs/tickets/model", "examples/tickets_test.csv")
    assert " Lima\n" in "".join(follow("README.md"))


@torch.no_grad()
def assert_measured_as_in_transformers(folder, table):
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokenizer, losses, matches = AutoTokenizer.from_pretrained(folder), [], 0
    for row in csv.DictReader(Path(table).read_text().splitlines()):
        prompt = tokenizer.encode(f"{row['message']} Team:")
        answer = [*tokenizer.encode(f" {row['team']}"), tokenizer.eos_token_id]
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        losses += (-logits.log_softmax(-1)[range(len(answer)), answer]).tolist()
        matches += logits.argmax(-1).tolist() == answer
    found = podtune.evaluate(model=folder, data=table, tp=3, precision="float32")
    assert found.loss == pytest.approx(sum(losses) / len(losses), abs=1e-4)
    assert found.exact_match == matches / found.examples


def test_the_python_page(follow):
    assert "' Lima' eos" in "".join(follow("docs/python.md"))
