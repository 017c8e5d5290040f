from pathlib import Path

import numpy as np
import pytest

from podtune.errors import InputError
from podtune.settings import (
    DecodingSettings,
    FinetuneSettings,
    GenerateSettings,
    ModelSettings,
    resolve,
)

PRESETS = Path(__file__).resolve().parents[2] / "config"
NEEDED = {"model": "m", "data": "d.jsonl", "output": "o"}


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "my.yaml").write_text(text, encoding=encoding)
        return str(tmp_path / "my.yaml")

    return write


def test_the_defaults_are_those_of_the_transformers_trainer():
    s = FinetuneSettings(**NEEDED)
    assert (s.peak_learning_rate, s.schedule, s.warmup_steps) == (5e-5, "linear", 0)
    assert (s.weight_decay, s.max_grad_norm) == (0, 1)
    assert (s.adam_beta1, s.adam_beta2, s.adam_epsilon) == (0.9, 0.999, 1e-8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_keywords_override_a_file(config, encoding):
    path = config("tp: 2\r\nbatch-size: 3\r\nlearning_rate: 5e-5\r\ndropout:\r\n", encoding)
    s = resolve(FinetuneSettings, path, **NEEDED, tp=4)
    assert (s.tp, s.batch_size, s.learning_rate, s.dropout) == (4, 3, 5e-5, None)


@pytest.mark.parametrize("text", ["0123", "1e5", "no", "2024-01-01", "1.10"])
def test_yaml_text_stays_text(config, text):
    s = resolve(GenerateSettings, config(f"model: m\nrevision: {text}\nprompt: {text}"))
    assert (s.revision, s.prompt) == (text, text)


def test_a_keyword_displaces_its_rival_in_the_file(config):
    s = resolve(FinetuneSettings, config("steps: 9"), **NEEDED, epochs=2)
    assert (s.steps, s.epochs) == (None, 2)
    s = resolve(GenerateSettings, config("prompt: a"), model="m", prompts="p.txt")
    assert (s.prompt, s.prompts) == (None, "p.txt")


def test_lora_has_its_own_rate_and_a_rank_of_0_turns_off_that_of_a_file(config):
    path = config("lora_rank: 4\nlora_alpha: 2\nlora_targets: [q, 'k,v']")
    s = resolve(FinetuneSettings, path, **NEEDED)
    assert (s.peak_learning_rate, s.lora_targets) == (2e-4, ("q", "k", "v"))
    s = resolve(FinetuneSettings, path, **NEEDED, lora_rank="0")
    assert (s.peak_learning_rate, s.lora_targets, s.lora_alpha) == (5e-5, (), None)


def test_another_model_does_not_inherit_the_revision_or_base_of_a_files(config):
    path = config("model: a\nrevision: r\nbase_model: b")
    assert resolve(ModelSettings, path, model="a").revision == "r"
    assert resolve(ModelSettings, path, model="other") == ModelSettings(model="other")


def test_one_file_serves_both_commands(config):
    path = config("model: m\ndata: d\noutput: o\ntop_k: 5")
    assert resolve(FinetuneSettings, path).data == "d"
    assert resolve(GenerateSettings, path).top_k == 5
    assert resolve(ModelSettings, path).model == "m"


@pytest.mark.parametrize("name", ["tiny", str(PRESETS / "tiny.yaml")])
def test_the_data_of_a_preset_lies_beside_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny").mkdir()
    assert resolve(FinetuneSettings, name).data == str(PRESETS / "tiny.jsonl")
    assert resolve(FinetuneSettings, name, data="mine.jsonl").data == "mine.jsonl"


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_is_valid(preset):
    tuning = resolve(FinetuneSettings, preset, data="train.jsonl", output="run")
    assert resolve(GenerateSettings, preset).model == tuning.model


def test_python_values_are_made_plain(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    s = FinetuneSettings(model=Path("m"), data="~/d", output="o", tp=np.int64(2), dropout=0)
    assert (s.model, s.data, type(s.tp), type(s.dropout)) == ("m", "/home/me/d", int, float)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tp": 0}, "--tp must be a whole number of 1 or more, not 0"),
        ({"tp": 1.5}, "--tp must be a whole number"),
        ({"tp": True}, "--tp must be a whole number"),
        ({"tp": None}, "--tp must be a whole number"),
        ({"seed": -1}, "--seed must be"),
        ({"learning_rate": "nan"}, "--learning_rate must be"),
        ({"max_grad_norm": float("inf")}, "--max_grad_norm must be"),
        ({"dropout": 1}, "--dropout must be"),
        ({"recompute": "maybe"}, "--recompute must be true or false"),
        ({"recompute": 1}, "--recompute must be true or false"),
        ({"schedule": "cos"}, "one of constant, linear, cosine, not 'cos'"),
        ({"output": ""}, "--output must be a path"),
        ({"output": "\ud800"}, "has a character that file names in"),
        ({"model": None}, "--model is missing"),
        ({"data": None}, "--data is missing"),
        ({"steps": 1, "epochs": 1}, "either --steps or --epochs"),
        ({"eval_data": "e", "eval_fraction": 0.1}, "either --eval_data or --eval_fraction"),
        ({"eval_fraction": 10}, "--eval_fraction must be a number above 0 and below 1"),
        ({"eval_every": 5}, "Add --eval_data or --eval_fraction"),
        ({"lora_targets": "q_proj"}, "--lora_targets does nothing without LoRA"),
        ({"lora_rank": 1, "from_scratch": True}, "would freeze the random weights"),
        ({"word_vectors": "v.txt"}, "Add --from_scratch"),
        ({"skip_rows": "label"}, "--skip_rows must be COLUMN=VALUE"),
        ({"lr": 1}, "Did you mean learning_rate?"),
        ({"top_k": 1}, "There is no setting top_k"),
    ],
)
def test_a_bad_keyword_is_named(keywords, message):
    with pytest.raises(InputError) as error:
        resolve(FinetuneSettings, None, **{**NEEDED, **keywords})
    assert message in str(error.value)


def test_decoding_settings_check_themselves_alone_and_within_generate():
    with pytest.raises(InputError, match="--top_p must be"):
        DecodingSettings(top_p=0)
    with pytest.raises(InputError, match="--min_new_tokens 9 is more than"):
        GenerateSettings(model="m", min_new_tokens=9, max_new_tokens=8)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "tp: 1\nbatch_sise: 2",
            "line 2: there is no setting batch_sise. Did you mean batch_size?",
        ),
        ("tp: 1\n\nsteps: many", "line 3: --steps must be a whole number"),
        ("tp: 1\ntp: 2", "line 2: tp is set a second time"),
        ("training:\n  steps: 2", "line 1: a setting takes one value"),
        ("tp: 1\n\tsteps: 2", "line 2: this is not valid YAML"),
        ("tp: 1\nprompt_format: {mr} =>", "line 2: this is not valid YAML"),
        ('tp: 1\ndata: "C:\\Users"', "single quotes around text"),
        ("tp: 1\nprompt: 'a\n\ndp: 2\n", "line 2: this is not valid YAML"),
        ("```yaml\ntp: 1\n```", "line 1: this is a fence of Markdown"),
        ("dp: 1\ntp:\xa02\nsteps: 1", "line 2: this has a no-break space"),
        ("tp:\xa02", "line 1: this has a no-break space"),
        ("- tp", "holds no settings"),
        ("", "holds no settings"),
    ],
)
def test_a_bad_file_is_named_with_its_line(config, text, message):
    path = config(text)
    with pytest.raises(InputError) as error:
        resolve(FinetuneSettings, path, **NEEDED)
    assert str(error.value).startswith(path)
    assert message in str(error.value)


def test_a_file_in_a_code_page_is_told_to_be_utf8(config):
    with pytest.raises(InputError, match=r"my\.yaml is not valid UTF-8\. Save it as UTF-8"):
        resolve(GenerateSettings, config("model: m\nprompt: café noir", "cp1252"))


def test_a_key_may_keep_the_dashes_of_its_flag(config):
    s = resolve(GenerateSettings, config("--model: m\n--top-k: 2\n--stop: [a, b]"))
    assert (s.model, s.top_k, s.stop) == ("m", 2, ("a", "b"))


def test_an_unknown_preset_lists_the_known():
    with pytest.raises(InputError, match=r"--config tinny: .* preset: .*tiny"):
        resolve(FinetuneSettings, "tinny")
