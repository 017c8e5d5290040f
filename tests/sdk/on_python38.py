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


if __name__ == "__main__":
    check_versions()
    import_every_module()
    assert json.loads(command("plan", "--config", "pod64", "--json"))["fits"]
    with tempfile.TemporaryDirectory() as scratch:
        train_and_generate(Path(scratch, "run"))
    print(
        f"The tiny preset trains and generates on ipu_model under Python {sys.version.split()[0]}."
    )
