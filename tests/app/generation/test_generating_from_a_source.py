"""Encoder-decoders generate what Transformers does, from the same generation config."""

import io
import sys

import pytest
import tiny_models
import torch

import podtune
from podtune.cli import main
from podtune.model_files.tiny import byte_tokenizer

CPU = {"device": "cpu", "precision": "float32"}
SOURCES = ["Hi,", "A source that is longer than thirty-two bytes", "", "naïve 語", 63 * "z"]
TOKENIZER = byte_tokenizer(for_encoder=True)
SUMMARISING = {
    "num_beams": 4,
    "forced_bos_token_id": 0,
    "forced_eos_token_id": tiny_models.EOS,
    "min_length": 6,
    "max_length": 16,
    "no_repeat_ngram_size": 3,
}


def saved(folder, family="bart", **generation):
    """Its weights are large enough for the source to matter, and it often ends a text itself."""
    model = tiny_models.build(family, vocab_size=len(TOKENIZER))
    for name, parameter in model.named_parameters():
        if "encoder_attn." in name and name.endswith("weight"):
            parameter.data *= 2
    model.final_logits_bias[0, tiny_models.EOS] += 4.5
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model


def transformers_tokens(model, source, **options):
    return model.generate(torch.tensor([TOKENIZER.encode(source)]), **options)[0, 1:].tolist()


@pytest.fixture(scope="module")
def summariser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("summariser")
    model = saved(folder, **SUMMARISING)
    expected = {
        penalty: [transformers_tokens(model, text, length_penalty=penalty) for text in SOURCES]
        for penalty in (1.0, 2.0)
    }
    assert expected[1.0] != expected[2.0]
    assert len({len(tokens) for tokens in expected[1.0]}) > 1
    return folder, expected


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"tp": 2, "dp": 2}])
def test_barts_beam_search_equals_transformers_alone_or_batched(summariser, layout):
    folder, expected = summariser
    with podtune.load(folder, batch_size=3, **layout, **CPU) as model:
        for penalty, batch_size in [(1.0, 1), (1.0, 3), (2.0, 1), (2.0, 3)]:
            results = model.generate(SOURCES, length_penalty=penalty, batch_size=batch_size)
            assert [result.token_ids for result in results] == expected[penalty]
    for result in results:
        assert result.text == TOKENIZER.decode(result.token_ids, skip_special_tokens=True)
        assert result.finish_reason == ("length" if len(result.token_ids) == 15 else "eos")


@pytest.mark.parametrize("family, device", [("marian", "cpu"), ("pegasus", "ipu_model")])
def test_other_families_and_strict_mode(tmp_path, family, device):
    reference = saved(tmp_path, family, bad_words_ids=[[1]], max_length=8, min_length=5)
    with podtune.load(tmp_path, device=device, precision="float32", batch_size=3) as model:
        for options in ({"repetition_penalty": 2.0}, {"num_beams": 3}):
            results = model.generate(SOURCES[:2], **options)
            expected = [transformers_tokens(reference, text, **options) for text in SOURCES[:2]]
            assert [result.token_ids for result in results] == expected


def test_the_source_and_the_output_each_have_all_the_positions(summariser):
    with podtune.load(summariser[0], batch_size=1, num_beams=1, **CPU) as model:
        [result] = model.generate(SOURCES[-1], min_new_tokens=99, max_new_tokens=99)
        with pytest.raises(podtune.InputError, match=r"has 65 tokens, but .* reads at most 64"):
            model.generate(64 * "z")
    assert (len(result.token_ids), result.finish_reason) == (63, "length")


def test_the_command_prints_the_outputs_alone(tmp_path, monkeypatch, capsys):
    saved(tmp_path, forced_bos_token_id=ord("k"), max_length=2)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"one\ntwo\n")))
    assert main(["generate", "--model", str(tmp_path)]) == 0
    assert capsys.readouterr().out == "k\nk\n"
