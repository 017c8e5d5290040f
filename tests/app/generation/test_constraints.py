"""Constrained output holds, however hard the model pulls against it."""

import json
import re
import sys

import jsonschema
import made_tokenizers
import numpy as np
import pytest
import tiny_models
from generation_rules import rules

import podtune
from podtune.cli import main
from podtune.generation.grammar import Grammars
from podtune.generation.request import Options
from podtune.generation.text import result_of

SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "size": {"enum": ["S", "XL"]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
HALF_LEGAL = 257  # The token `"}.`


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("constrained")
    tiny_models.save(
        tiny_models.build("llama", vocab_size=264, max_position_embeddings=256), folder
    )
    tokenizer = tiny_models.tokenizer()
    tokenizer.add_tokens(['"}.'])
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    with podtune.load(folder, precision="float32", max_new_tokens=200) as loaded:
        yield loaded


def biased(model, biases, **options):
    options = Options(logit_bias=biases, temperature=1.0, num_return_sequences=6, seed=0, **options)
    requests = model._builder.build(["Go:"], options)
    return [result_of(*output) for output in model._engine.stream(requests, 8)]


@pytest.mark.parametrize("pulled", [*b"\t\n \\\xe2\x80", HALF_LEGAL, tiny_models.EOS, 260])
def test_json_is_valid_whatever_the_model_prefers(model, pulled):
    results = biased(model, {pulled: 50.0}, json_schema=SCHEMA, max_new_tokens=200)
    for result in results:
        assert result.finish_reason == "eos"
        jsonschema.validate(json.loads(result.text), SCHEMA)
    if pulled == ord("\\"):
        assert json.loads(results[0].text)["name"] == "\\" * 12


def test_no_ban_lifts_the_constraint(model):
    options = {"no_repeat_ngram_size": 1, "min_new_tokens": 30, "top_k": 1, "temperature": 1.0}
    assert model.generate("a", regex="aaa", **options)[0].text == "aaa"


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"temperature": 2.0, "top_p": 0.5}])
def test_a_regex_and_choices(model, options):
    for result in model.generate(["x", "yz"], regex=r"[0-9]{3}-[a-c]{1,9}\.", **options):
        assert re.fullmatch(r"[0-9]{3}-[a-c]{1,9}\.", result.text)
    choices = ["a, b", 'a "c"', "é\n🍮", "a"]
    assert {r.text for r in model.generate(list("abcdefgh"), choices=choices, **options)} <= {
        *choices
    }


def test_every_choice_can_come(model):
    results = model.generate("x", choices="no, not,yes", temperature=99.0, num_return_sequences=40)
    assert {result.text for result in results} == {"no", "not", "yes"}


def test_a_list_of_one_choice_keeps_its_commas_and_digits_are_ascii(model):
    assert model.generate("a", choices=["Hello, world"])[0].text == "Hello, world"
    samples = model.generate("a", regex=r"\d{3}\w", temperature=9.0, num_return_sequences=8)
    assert all(result.text.isascii() for result in samples)


@pytest.mark.parametrize("kind", made_tokenizers.KINDS)
def test_a_reply_may_start_with_the_space_that_decoding_drops(kind, tmp_path):
    tokenizer = made_tokenizers.tokenizer(kind, template="mistral")
    natural = tokenizer.encode("the harbour" if kind == "bytes" else "harbour")[-1]
    folder = made_tokenizers.save_model(tmp_path, tokenizer)
    with podtune.load(folder, precision="float32", chat=True) as model:
        for choices in ([" the", " harbour"], ["the", "harbour"]):
            samples = model.generate("a", choices=choices, temperature=9.0, num_return_sequences=16)
            assert {result.text for result in samples} == {*choices}
        [scoring] = model._builder.build_scoring("a", ["harbour"], model._options)
        assert scoring.token_ids[scoring.scores_from :] == [natural]
        [result] = biased(model, {natural: 50.0}, chat=True, choices=["the", "harbour"])[:1]
        assert kind == "bytes" or (result.token_ids[0], result.text) == (natural, "harbour")


@pytest.mark.slow
def test_flan_t5_chooses(downloaded):
    with podtune.load(downloaded("google/flan-t5-small"), precision="float32") as model:
        prompts = [
            f"Review: {text}. Is it positive or negative?" for text in ("I love it", "Awful")
        ]
        results = model.generate(prompts, choices="positive,negative")
    assert [result.text for result in results] == ["positive", "negative"]
    assert [len(result.token_ids) for result in results] == [2, 2]


def test_a_model_that_lacks_every_allowed_token_says_so():
    grammar = Grammars(tiny_models.tokenizer()).compile(None, "a", (), [tiny_models.EOS])
    own = rules([0], undecodable=[ord("a")], grammar=grammar)
    with pytest.raises(podtune.RunError, match="allows no token"):
        own.apply(own.initial, np.zeros(257, np.float32))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"regex": "(a"}, "regex cannot be used: .*unclosed"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "json_schema cannot"),
        ({"json_schema": {"const": {1}}}, "json_schema cannot be used"),
        ({"json_schema": "no-such.json"}, "no-such.json: No such file"),
        ({"json_schema": {"$ref": "#"}}, "json_schema cannot be used"),
        ({"json_schema": "{oops"}, "not valid JSON"),
        ({"regex": "a?" * 1001}, "2,002 characters, and the limit is 2,000"),
        ({"choices": []}, "choices is empty"),
        ({"json_schema": 3}, "json_schema must be"),
        ({"regex": "a", "choices": "b"}, "either regex or choices"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_constraint_is_named(model, options, message):
    with pytest.raises(podtune.InputError, match=message):
        model.generate("a", **options)


def test_the_command_reads_a_schema_as_people_save_it(folder, tmp_path, capsys, monkeypatch):
    path = tmp_path / "schema.json"
    path.write_text(json.dumps(SCHEMA, indent=2), encoding="utf-16", newline="\r\n")
    command = ["generate", "--model", str(folder), "--prompt", "a", "--json_schema", str(path)]
    assert main([*command, "--json"]) == 0
    jsonschema.validate(json.loads(json.loads(capsys.readouterr().out)["text"]), SCHEMA)
    assert main([*command, "--max_new_tokens", "3"]) == 0
    assert "ran out of tokens" in capsys.readouterr().err
    for flags, texts in ((["a,b"], "ab"), (["a,b", "--choices", "a,b"], ["a,b"])):
        assert main([*command[:-2], "--choices", *flags]) == 0
        assert capsys.readouterr().out.splitlines()[-1] in list(texts)
    monkeypatch.setitem(sys.modules, "llguidance", None)
    assert main(command) == 2
    assert '".[constrained]"' in capsys.readouterr().err
