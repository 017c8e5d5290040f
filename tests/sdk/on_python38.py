"""podtune with the versions that go with the Poplar SDK. `make test-py38` runs this."""

import importlib
import json
import pkgutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy
import torch
import transformers

import podtune

EXAMPLES = Path(__file__).parents[2] / "examples"
PACKAGES = ["podtune", "modelling", "popxl_torch", "popxl", "popxl_addons", "popart", "popdist"]


def check_versions():
    assert sys.version_info[:2] == (3, 8), sys.version
    for library, release in [(numpy, "1."), (torch, "2.4."), (transformers, "4.46.")]:
        assert library.__version__.startswith(release), (library.__name__, library.__version__)


def import_every_module():
    for name in PACKAGES:
        for module in pkgutil.walk_packages(importlib.import_module(name).__path__, f"{name}."):
            if not module.name.endswith("__main__"):
                importlib.import_module(module.name)


def command(*words):
    arguments = [sys.executable, "-m", podtune.__name__, *map(str, words)]
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def train_and_generate(folder):
    preset = ["--config", "tiny", "--device", "ipu_model"]
    command("finetune", *preset, "--output", folder)
    text = command("generate", *preset, "--model", folder / "model", "--prompt", "Capital of Peru:")
    assert text == " Lima\n", text


def adapt_and_measure(folder):
    """From a CSV, through LoRA and validation, to quantised scores and beams."""
    job = {"device": "ipu_model", "tp": 2, "scratch_dir": folder / "scratch"}
    data = {"data": EXAMPLES / "tickets.csv", "sequence_length": 64}
    data.update(prompt_format="{message}", completion_format=" {team}")
    options = {"lora_rank": 2, "steps": 2, "eval_fraction": 0.1, "sequence_parallel": True}
    podtune.finetune(model="tiny", output=folder / "lora", **job, **data, **options)
    assert (folder / "lora" / "loss.png").exists()
    merged = podtune.evaluate(model=folder / "lora" / "model", **job, **data)
    rounded = podtune.evaluate(model=folder / "lora" / "adapter", quantize="int4", **job, **data)
    assert 0 < abs(rounded.loss - merged.loss) < 0.05, (rounded, merged)
    podtune.finetune(config="tiny-seq2seq", output=folder / "seq2seq", steps=2, **job)
    with podtune.load(folder / "seq2seq" / "model", num_beams=2, **job) as model:
        assert len(model.generate("abc", min_new_tokens=3, max_new_tokens=3)[0].token_ids) == 3


def run_a_plain_program():
    launcher = [sys.executable, "-m", "popxl_torch", str(EXAMPLES / "plain_popxl.py")]
    subprocess.run(launcher, check=True)


if __name__ == "__main__":
    check_versions()
    import_every_module()
    assert json.loads(command("plan", "--config", "pod64", "--json"))["fits"]
    with tempfile.TemporaryDirectory() as scratch:
        train_and_generate(Path(scratch, "run"))
        adapt_and_measure(Path(scratch))
    run_a_plain_program()
    print(f"The tiny models train and generate on ipu_model under Python {sys.version.split()[0]}.")
