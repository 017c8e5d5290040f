"""Adapters that PEFT wrote give PEFT's logits here, or are refused by name."""

import json
import shutil

import pytest
import tiny_models
import torch
from peft_reference import (
    assert_same_logits,
    edit_options,
    load_base,
    make_adapter,
    our_logits,
    their_logits,
)
from safetensors.torch import load_file, save_file

from podtune import cli
from podtune.errors import InputError
from podtune.model_files.source import open_model

Q_PROJ = "base_model.model.transformer.h.0.attn.q_proj"


@pytest.fixture(scope="module")
def original(model_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return folder, their_logits(make_adapter(model_folder("gptj"), folder))


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "adapter")


def edit_tensors(folder, edit):
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(edit(tensors), folder / "adapter_model.safetensors")


@pytest.mark.parametrize("family", tiny_models.ALL_FAMILIES + tiny_models.SEQ2SEQ_FAMILIES)
def test_every_family(model_folder, tmp_path, family):
    theirs = their_logits(make_adapter(model_folder(family), tmp_path, target_modules="all-linear"))
    assert (theirs - their_logits(load_base(model_folder(family)))).abs().max() > 0.01
    assert_same_logits(our_logits(tmp_path), theirs)


@pytest.mark.parametrize(
    "family, options",
    [
        ("gptj", {"target_modules": r".*\.1\.(attn\.[qv]_proj|mlp\.fc_in)", "use_rslora": True}),
        ("gptj", {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"h\.1\..*": 11}}),
        ("gptj", {"layers_to_transform": [1], "layers_pattern": "h", "safe_serialization": False}),
        ("gptj", {"target_modules": "all-linear", "exclude_modules": ["k_proj"], "bias": "all"}),
        ("gptj", {"target_modules": ["fc_in", "lm_head"], "lora_bias": True}),
        ("gptj", {"target_modules": ["wte", "fc_out"], "modules_to_save": ["lm_head", "ln_f"]}),
        ("gpt_neo", {"target_modules": ["out_proj", "c_fc"], "use_dora": True}),
        ("gpt2", {"target_modules": ["attn.c_proj", "c_attn"], "use_dora": True}),
        ("gpt2", {"target_modules": ["c_proj"], "fan_in_fan_out": True, "bias": "lora_only"}),
        ("gpt_neox", {"target_modules": ["dense", "lm_head"], "init_lora_weights": "gaussian"}),
    ],
)
def test_options_that_merging_implements(model_folder, tmp_path, family, options):
    theirs = their_logits(make_adapter(model_folder(family), tmp_path, **options))
    assert_same_logits(our_logits(tmp_path, tp=1), theirs)


def test_the_options_of_early_releases(adapter, original, model_folder):
    early = {
        "base_model_name_or_path": str(model_folder("gptj")),
        "enable_lora": None,
        "merge_weights": False,
        "lora_alpha": 5,
        "peft_type": "LORA",
        "r": 3,
        "target_modules": "all-linear",
        "exclude_modules": r".*(k_proj|out_proj|fc_in|fc_out)",
        "an_option_of_next_year": False,
    }
    (adapter / "adapter_config.json").write_text(json.dumps(early), encoding="utf-8-sig")
    assert_same_logits(our_logits(adapter), original[1])


@pytest.mark.parametrize(
    "option, value",
    [
        ("peft_type", "PREFIX_TUNING"),
        ("task_type", "SEQ_CLS"),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "loftq"),
        ("layer_replication", [[0, 2], [0, 2]]),
        ("alora_invocation_tokens", [1, 2]),
        ("trainable_token_indices", [0]),
        ("target_parameters", ["mlp.fc_in.weight"]),
        ("enable_lora", [True, False, True]),
        ("use_qalora", True),
        ("an_option_of_next_year", 0.5),
        ("r", "3"),
        ("r", 0),
        ("lora_alpha", float("nan")),
        ("use_rslora", "false"),
        ("target_modules", "(q_proj"),
        ("rank_pattern", {"q_proj": 1.5}),
    ],
)
def test_other_options_are_refused_by_name(adapter, option, value):
    edit_options(adapter, **{option: value})
    with pytest.raises(InputError, match=option):
        open_model(str(adapter))


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"r": 4}, r"shape \(3, 32\).*rank of 4"),
        ({"target_modules": ["q_proj"]}, "has tensors for transformer.h.0.attn.v_proj"),
        ({"target_modules": "all-linear"}, "targets transformer.h.0.attn.k_proj"),
        ({"use_dora": True}, "calls for .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base model. Give --base_model"),
        ({"base_model_name_or_path": "/content/drive/gone"}, "If it has moved, give --base_model"),
    ],
)
def test_options_that_disagree_with_the_files(adapter, read_model, changes, message):
    edit_options(adapter, **changes)
    with pytest.raises(InputError, match=message):
        read_model(adapter)


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda tensors: {}, "holds no LoRA tensors"),
        (lambda tensors: {**tensors, "score.weight": torch.ones(2)}, "no place for score.weight"),
        (lambda tensors: {**tensors, f"{Q_PROJ}.lora_E": torch.ones(3)}, "lora_E"),
        (lambda tensors: {**tensors, f"{Q_PROJ}.lora_B.bias": torch.ones(32)}, "lora_bias"),
        (lambda tensors: {name: t / 0 for name, t in tensors.items()}, "not finite"),
    ],
)
def test_tensors_that_cannot_be_merged(adapter, read_model, edit, message):
    edit_tensors(adapter, edit)
    with pytest.raises(InputError, match=message):
        read_model(adapter)


def test_a_pickle_of_objects_is_not_loaded(adapter, read_model):
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(InputError, match="no adapter weights"):
        read_model(adapter)
    torch.save({"layer": torch.nn.Linear(1, 1)}, adapter / "adapter_model.bin")
    with pytest.raises(InputError, match="Python objects"):
        read_model(adapter)


def test_base_model_overrides_the_recorded_one(adapter, original, model_folder, tmp_path):
    edit_options(adapter, base_model_name_or_path="/content/drive/gone", revision="v1")
    assert_same_logits(our_logits(adapter, base_model=str(model_folder("gptj"))), original[1])

    deeper = tiny_models.save(tiny_models.build("gptj", num_hidden_layers=3), tmp_path / "deeper")
    for base, message in [
        (deeper, "targets transformer.h.2.attn.q_proj"),
        (model_folder("gpt2"), "does not fit"),
        (original[0], "is an adapter too"),
    ]:
        with pytest.raises(InputError, match=message):
            our_logits(adapter, base_model=str(base))
    with pytest.raises(InputError, match="--base_model is for adapters"):
        open_model("tiny", base_model="tiny")


def test_a_model_beside_the_adapter_is_its_base(adapter, original, model_folder):
    edit_options(adapter, base_model_name_or_path="/content/drive/gone")
    shutil.copytree(model_folder("gptj"), adapter, dirs_exist_ok=True)
    assert_same_logits(our_logits(adapter), original[1])


def test_convert_merges_and_verify_agrees(adapter, original, tmp_path):
    assert cli.main(["convert", "--model", str(adapter), "--output", str(tmp_path / "out")]) == 0
    assert_same_logits(their_logits(load_base(tmp_path / "out")), original[1])
    assert cli.main(["verify", "--model", str(adapter), "--tp", "2", "--precision", "float32"]) == 0
