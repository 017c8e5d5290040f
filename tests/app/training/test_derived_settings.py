"""A run's settings.yaml as the config of another."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import podtune
from podtune.settings import FinetuneSettings, resolve

ROOT = Path(__file__).resolve().parents[3]
JOB = {"model": "tiny", "data": ROOT / "config/tiny.jsonl", "epochs": 1, "lora_rank": 8}


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    return podtune.finetune(**JOB, output=tmp_path_factory.mktemp("first"))


@pytest.fixture
def config(first):
    return first.model.with_name("settings.yaml")


def planned(config=None, **keywords):
    run = podtune.finetune(config, **keywords, output="other", dry_run=True)
    return run.settings, run.steps


@pytest.mark.parametrize(
    "change",
    [{"lora_rank": "64"}, {"lora_rank": 0}, {"batch_size": 16}],
    ids=str,
)
def test_an_override_gives_what_it_would_have_given_in_the_first_command(config, change):
    assert planned(config, **change) == planned(**{**JOB, **change})


def test_another_model_gets_its_own_row_length(config, model_folder):
    assert planned(config, model=model_folder("gptj"))[0].sequence_length == 64


def test_the_file_repeats_its_runs_choices_and_holds_only_settings(first, config):
    assert resolve(FinetuneSettings, config, lora_rank="8") == first.settings
    assert resolve(FinetuneSettings, config, seed=1) == replace(first.settings, seed=1)
    assert FinetuneSettings(**yaml.safe_load(config.read_text())) == first.settings


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\r"), ("utf-16", "\r\n")])
def test_an_edited_value_stays(config, encoding, line_end):
    text = config.read_text().replace("learning_rate: 0.0002", "learning_rate: 0.5")
    Path("mine.yaml").write_text(text.replace("\n", line_end), encoding)
    settings = resolve(FinetuneSettings, "mine.yaml", lora_rank=64)
    assert (settings.learning_rate, settings.lora_alpha) == (0.5, None)


def test_the_next_runs_file_still_tells_what_was_given_from_what_was_derived(config):
    podtune.finetune(config, output="second", steps=1, learning_rate=2e-4)
    assert planned("second/settings.yaml", lora_rank=64)[0].lora_alpha == 128
    assert planned("second/settings.yaml", lora_rank=0)[0].learning_rate == 2e-4
