"""A file's name is any bytes, though several libraries take only UTF-8."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from watched_runs import flags, metrics

from podtune.cli import main
from podtune.model_files.tensor_files import PickleFile

ROOT = Path(__file__).resolve().parents[3]
ODD = os.fsdecode("café".encode("latin-1"))

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no such names.")


@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.parametrize("where", ["paths", "working folder"])
def test_a_run_saves_and_resumes(where, rank):
    Path(ODD).mkdir()
    shutil.copy(ROOT / "config/tiny.jsonl", ODD)
    folder = Path(ODD if where == "paths" else "")
    os.chdir("." if where == "paths" else ODD)
    paths = {"data": folder / "tiny.jsonl", "output": folder / "run", "scratch_dir": folder / "tmp"}
    job = {"model": "tiny", "offload": "disk", "lora_rank": rank, "tensorboard": True, **paths}
    assert main(flags({**job, "steps": 1})) == 0
    assert main(flags({"config": folder / "run/settings.yaml", "steps": 2, "resume": True})) == 0
    assert len(metrics(folder / "run")) == 2
    assert (folder / "run/model/tokenizer.json").exists() and (folder / "run/loss.png").exists()


def test_pickled_weights_are_read():
    torch.save({"a": torch.arange(3)}, "weights.bin")
    os.rename("weights.bin", ODD)
    assert PickleFile(Path(ODD)).read("a").tolist() == [0, 1, 2]


def test_a_model_is_converted_tuned_and_run():
    assert main(["convert", "--model", "tiny", "--output", f"{ODD}/base"]) == 0
    job = {"config": "tiny", "model": f"{ODD}/base", "output": "run", "steps": 1, "lora_rank": 2}
    assert main(flags(job)) == 0
    assert main(["generate", "--model", "run/adapter", "--prompt=a", "--max_new_tokens=1"]) == 0
