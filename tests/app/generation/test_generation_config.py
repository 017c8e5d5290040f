"""A model's generation config gives the defaults, and flags override them."""

import json
import shutil

import pytest
import torch
import transformers

import podtune

CPU = {"device": "cpu", "precision": "float32", "batch_size": 1}
PROMPT = "Hi,"


@pytest.fixture
def configured(model_folder, tmp_path):
    """Maps generation options to a model that stores them, in either of the two files."""

    def folder(options, file="generation_config.json"):
        path = shutil.copytree(model_folder("gptj"), tmp_path / "model") / file
        stored = json.loads(path.read_text())
        (path.parent / "generation_config.json").unlink()
        stored.pop("_from_model_config", None)
        path.write_text(json.dumps({**stored, **options}))
        return path.parent

    return folder


def transformers_tokens(folder, prompt, **options):
    ids = torch.tensor([list(prompt.encode())])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(ids, pad_token_id=0, **options)[0, ids.shape[1] :].tolist()


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_the_config_gives_defaults_that_flags_override(configured, file):
    options = {
        "num_beams": 3,
        "length_penalty": 0.5,
        "early_stopping": "never",
        "no_repeat_ngram_size": 2,
        "repetition_penalty": 1.3,
        "min_length": 7,
        "max_length": 12,
        "forced_bos_token_id": 65,
        "forced_eos_token_id": 256,
        "eos_token_id": [256, *range(128, 190)],
    }
    folder = configured(options, file)
    with podtune.load(folder, **CPU) as model:
        for flags in ({}, {"num_beams": 1, "max_new_tokens": 3}, {"min_new_tokens": 0}):
            for prompt in (PROMPT, "a"):
                expected = transformers_tokens(folder, prompt, **flags)
                assert model.generate(prompt, **flags)[0].token_ids == expected
        with pytest.raises(
            podtune.InputError, match=r"12 tokens.*max_length of 12.*Pass max_new_tokens"
        ):
            model.generate(12 * "a")


def test_bad_words_and_suppressed_tokens_never_come(configured, model_folder):
    free = transformers_tokens(model_folder("gptj"), PROMPT, max_new_tokens=8)
    options = {"bad_words_ids": [free[1:3], [256]], "max_new_tokens": 8}
    partly = transformers_tokens(model_folder("gptj"), PROMPT, **options)
    folder = configured({**options, "suppress_tokens": partly[-1:]})
    with podtune.load(folder, **CPU) as model:
        tokens = model.generate(PROMPT)[0].token_ids
    assert free != partly != tokens == transformers_tokens(folder, PROMPT)


def test_the_length_that_old_configs_all_state_is_not_a_choice(configured):
    with podtune.load(configured({"max_length": 20}, "config.json"), **CPU) as model:
        assert len(model.generate(PROMPT)[0].token_ids) > 20


@pytest.mark.parametrize("key", ["max_length", "max_new_tokens"])
def test_a_minimum_from_a_flag_outranks_the_models_maximum(configured, key):
    with podtune.load(configured({key: 6}), **CPU) as model:
        assert len(model.generate(PROMPT, min_new_tokens=9)[0].token_ids) == 9


def test_what_is_not_followed_is_named(configured, capsys):
    options = {"encoder_no_repeat_ngram_size": 3, "num_beam_groups": 1, "typical_p": 0.5}
    folder = configured({**options, "do_sample": True, "temperature": 0.7})
    podtune.load(folder, **CPU).close()
    unfollowed, sampling = capsys.readouterr().err.splitlines()[-2:]
    assert "sets encoder_no_repeat_ngram_size, which podtune does not follow" in unfollowed
    assert "temperature=0.7, top_k=50, top_p=1.0" in sampling
    podtune.load(folder, temperature=0.7, **CPU).close()
    [unfollowed] = capsys.readouterr().err.splitlines()
    assert "sets encoder_no_repeat_ngram_size, typical_p, which" in unfollowed


@pytest.mark.parametrize(
    "key, value",
    [
        ("num_beams", 0),
        ("max_length", "long"),
        ("early_stopping", "sometimes"),
        ("forced_eos_token_id", 9999),
        ("bad_words_ids", [["word"]]),
        ("suppress_tokens", {"a": 1}),
    ],
)
def test_a_broken_value_is_refused_before_the_weights_are_read(configured, key, value):
    folder = configured({key: value})
    (folder / "model.safetensors").unlink()
    with pytest.raises(podtune.InputError, match=f"generation config of .* {key} must"):
        podtune.load(folder, **CPU)
