"""Resuming a finished run mends its `model/` and `adapter/`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from watched_runs import snapshot

import podtune

JOB = {"config": "tiny", "steps": 1, "tp": 1, "lora_rank": 2, "resume": True}
RECEIPT = Path("run/model/.podtune-export")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return podtune.finetune(**JOB, output=tmp_path_factory.mktemp("finished")).model.parent


@pytest.fixture(autouse=True)
def copy(finished, in_empty_folder):
    shutil.copytree(finished, "run")


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def resumed():
    podtune.finetune(**JOB, output="run")
    return results()


def results():
    return {**snapshot("run/model"), **snapshot("run/adapter")}


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("model/model.safetensors", cut),
        ("model/model.safetensors", zero_the_end),
        ("model/config.json", zero),
        ("model/*", zero),
        ("model/.podtune-export", os.remove),
        ("adapter/adapter_model.safetensors", zero),
        ("adapter/tokenizer.json", cut),
        ("adapter/adapter_config.json", os.remove),
    ],
)
def test_a_damaged_result_is_written_again_beside_the_users_files(pattern, harm):
    Path("run/model/notes").mkdir()
    Path("run/model/notes/mine.txt").write_text("mine")
    whole = results()
    for path in filter(Path.is_file, Path("run").glob(pattern)):
        harm(path)
    assert results() != whole
    assert resumed() == whole


def test_weights_are_checked_under_a_receipt_without_checksums(capsys):
    whole, receipt = results(), json.loads(RECEIPT.read_text())
    RECEIPT.write_text(json.dumps({key: receipt[key] for key in ("from", "files")}))
    cut(Path("run/model/model.safetensors"))
    assert resumed() == whole
    assert "model.safetensors is missing or damaged" in capsys.readouterr().err


def test_an_edited_config_is_no_damage():
    Path("run/model/generation_config.json").write_text('{"max_new_tokens": 5}')
    edited = results()
    assert resumed() == edited


def test_a_users_own_model_is_not_taken_for_a_damaged_one():
    RECEIPT.unlink()
    Path("run/model/model.safetensors").write_text("mine")
    with pytest.raises(podtune.RunError, match=r"model\.safetensors is in the way"):
        resumed()
