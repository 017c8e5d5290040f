"""PEFT's own adapters that change an embedding or the head, or the size of the vocabulary."""

import json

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

import podtune
from podtune.errors import InputError
from podtune.model_files.source import open_model

ROWS, WHOLE = "trainable_token_indices", "modules_to_save"
TIED = {"ensure_weight_tying": True}
IDS = [258, 5, 257]


def all_logits(model, prompt):
    ids = torch.tensor([prompt])
    decoder = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=ids, **decoder).logits


def convert(adapter, output):
    merged = load_base(podtune.convert(model=adapter, output=output))
    head, embedding = merged.get_output_embeddings(), merged.get_input_embeddings()
    return merged, head.weight is embedding.weight


@pytest.mark.parametrize(
    "family, rows, options, stays_tied",
    [
        ("llama", 259, {ROWS: IDS}, True),
        ("llama", None, {ROWS: {"lm_head": [5, 9]}}, False),
        ("llama", None, {ROWS: {"embed_tokens": [5, 9], "lm_head": [7]}}, False),
        ("llama", 259, {}, True),  # PEFT stores the resized tables, though they were frozen.
        ("llama", 259, {WHOLE: ["embed_tokens", "lm_head"]}, False),
        ("llama", None, {WHOLE: ["lm_head"]}, False),
        ("llama", 259, {WHOLE: ["embed_tokens"], **TIED}, True),
        ("llama", 259, {"target_modules": ["q_proj", "embed_tokens"]}, False),
        ("llama", None, {"target_modules": ["q_proj", "embed_tokens"], **TIED}, False),
        ("gpt2", None, {"target_modules": ["c_fc", "lm_head"]}, False),
        ("gptj", 259, {ROWS: IDS}, False),
        ("gpt_neox", 259, {ROWS: {"embed_in": IDS, "lm_head": IDS}}, False),
        ("bart", 259, {ROWS: IDS}, True),
        ("bart", None, {WHOLE: ["embed_tokens", "lm_head"]}, False),
        ("marian", None, {ROWS: [5, 9], "target_modules": ["fc1"]}, True),
        ("t5", 259, {WHOLE: ["lm_head"]}, False),
        ("flan_t5", None, {ROWS: [5, 9]}, False),
    ],
)
def test_it_merges_as_peft_computes(model_folder, tmp_path, family, rows, options, stays_tied):
    theirs = make_adapter(model_folder(family), tmp_path / "adapter", rows=rows, **options)
    merged, is_tied = convert(tmp_path / "adapter", tmp_path / "merged")
    prompt = [5, 9, 7, 100, (rows or 257) - 1, (rows or 257) - 2]
    assert_same_logits(all_logits(merged, prompt), all_logits(theirs, prompt))
    assert is_tied == stays_tied
    assert merged.config.vocab_size == (rows or 257)


def test_a_table_that_was_cut_to_its_tokenizer(tmp_path):
    base = tiny_models.save(tiny_models.build("gptj", vocab_size=264), tmp_path / "base")
    theirs = make_adapter(base, tmp_path / "adapter", rows=257, **{WHOLE: ["wte", "lm_head"]})
    assert_same_logits(our_logits(tmp_path / "adapter"), their_logits(theirs))


@pytest.mark.parametrize(
    "family, options, trained",
    [
        ("gptj", {ROWS: IDS}, {ROWS: dict.fromkeys(["transformer.wte", "lm_head"], sorted(IDS))}),
        ("llama", {}, {ROWS: {"model.embed_tokens": [257, 258]}}),
        ("llama", {WHOLE: ["embed_tokens", "lm_head"]}, {WHOLE: ["model.embed_tokens", "lm_head"]}),
    ],
)
def test_training_goes_on_from_where_peft_was(model_folder, tmp_path, family, options, trained):
    theirs = make_adapter(model_folder(family), tmp_path / "adapter", rows=259, **options)
    run = podtune.finetune(**continuing(tmp_path))
    prompt = [5, 100, 257, 258]
    assert_same_logits(all_logits(load_base(run.model), prompt), all_logits(theirs, prompt))
    assert_same_logits(our_logits(run.adapter, 1, prompt), their_logits(theirs, prompt))
    written = json.loads((run.adapter / "adapter_config.json").read_text())
    assert {key: written[key] for key in written.keys() & {ROWS, WHOLE, *TIED}} == trained


def continuing(folder):
    (folder / "data.txt").write_text("Some text to read.")
    paths = {"model": folder / "adapter", "data": folder / "data.txt", "output": folder / "run"}
    return {**paths, "lora_rank": 3, "steps": 1, "learning_rate": 0, "precision": "float32"}


def edit_tensors(folder, edit):
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(edit(tensors), folder / "adapter_model.safetensors")


def test_what_can_be_run_but_not_trained_further(model_folder, tmp_path):
    make_adapter(model_folder("llama"), tmp_path / "adapter", **{WHOLE: ["lm_head"]})
    with pytest.raises(InputError, match="can be run, but not trained further"):
        podtune.finetune(**continuing(tmp_path))
    make_adapter(model_folder("gptj"), tmp_path / "adapter", rows=259)
    edit_tensors(tmp_path / "adapter", lambda tensors: {n: 2 * t for n, t in tensors.items()})
    with pytest.raises(InputError, match=r"frozen transformer\.wte\.weight that is not its base's"):
        podtune.finetune(**continuing(tmp_path))


def test_rows_that_disagree_with_the_options(model_folder, tmp_path):
    make_adapter(model_folder("llama"), tmp_path, **{ROWS: [5, 9]})
    for ids, message in [
        ([5], r"shape \(2, 32\), but .* lists 1 trainable_token_indices"),
        (None, "lists 0 trainable_token_indices"),
        ([5, 300], "row for token 300, but its base has only 257"),
        ([5, -1], "must be a list of token ids"),
        ({"embed_tokens": "5"}, "must be a list of token ids"),
    ]:
        edit_options(tmp_path, **{ROWS: ids})
        with pytest.raises(InputError, match=message):
            open_model(str(tmp_path))
    edit_options(tmp_path, **{ROWS: [5, 9]})
    edit_tensors(tmp_path, lambda tensors: {n: t for n, t in tensors.items() if "lora_" in n})
    with pytest.raises(InputError, match="no embedding or head has such rows"):
        open_model(str(tmp_path))


def test_a_t5_cannot_have_two_embeddings(model_folder, tmp_path):
    make_adapter(model_folder("t5"), tmp_path, **{WHOLE: ["embed_tokens"]})
    with pytest.raises(InputError, match="a T5 has one for both"):
        open_model(str(tmp_path))
