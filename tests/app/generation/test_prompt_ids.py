"""A model writes what it was taught, whatever lies at the border of prompt and answer."""

import json
import subprocess
import sys

import made_tokenizers
import numpy as np
import pytest
import tiny_models
import transformers
from generation_rules import rules

import podtune
from podtune.cli import main
from podtune.generation.text import Token

PAIRS = {
    "We walked to the": " harbour",
    "We walked to the har": "bour",
    "Capital of Peru?\n\n": "Lima",
    "It is ": "the harbour",
    "Smile 🙂": "🙃 then",
}


@pytest.mark.parametrize("kind", made_tokenizers.KINDS)
def test_what_evaluate_calls_a_match_is_generated(tmp_path, capsys, greedy_reference, kind):
    tokenizer = made_tokenizers.tokenizer(kind, "<s> $A </s>")
    data = tmp_path / "pairs.jsonl"
    data.write_text("\n".join(json.dumps({"prompt": p, "completion": c}) for p, c in PAIRS.items()))
    base = made_tokenizers.save_model(tmp_path / "base", tokenizer)
    options = {"steps": 80, "learning_rate": 1e-2, "batch_size": 2, "precision": "float32"}
    run = podtune.finetune(
        model=base, data=data, output=tmp_path / "run", from_scratch=True, **options
    )
    assert podtune.evaluate(model=run.model, data=data).exact_match == 1
    with podtune.load(run.model, precision="float32") as model:
        results = model.generate(list(PAIRS))
    assert {result.prompt: result.text for result in results} == PAIRS

    reference = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    for result in results:
        ids = tokenizer.encode(result.prompt)[:-1]
        tokens, logprobs = greedy_reference(reference, ids, max_new_tokens=20)
        assert (result.token_ids, result.logprobs) == (tokens, pytest.approx(logprobs, abs=1e-4))
        assert result.prompt + result.text == tokenizer.decode(
            ids + tokens, skip_special_tokens=True
        )
    capsys.readouterr()
    assert main(["generate", "--model", str(run.model), "--prompt", "We walked to the har"]) == 0
    assert capsys.readouterr().out == "bour\n"


def test_the_space_after_a_special_token_is_kept():
    tokenizer = made_tokenizers.tokenizer("metaspace")
    ours = rules(tokenizer.encode("We</s>"), tokenizer=tokenizer)
    the = Token(tokenizer.encode("the")[0], 0.0, "", None)
    assert ours.extend(ours.initial, the).tokens[0].text == " the"


@pytest.mark.parametrize("adds", ["$A", "<s> $A"])
def test_a_start_token_is_never_doubled_or_invented(tmp_path, greedy_reference, adds):
    tokenizer = made_tokenizers.tokenizer(adds=adds)
    folder = made_tokenizers.save_model(tmp_path, tokenizer)
    reference, the = (
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        tokenizer.encode("the"),
    )
    with podtune.load(folder, precision="float32", max_new_tokens=2) as model:
        results = model.generate(["the", "<s>the", ""])
    for result, ids in zip(
        results, [the, tokenizer.encode("<s>the", add_special_tokens=False), [0]]
    ):
        assert result.logprobs == pytest.approx(
            greedy_reference(reference, ids, max_new_tokens=2)[1], abs=1e-4
        )


def test_no_way_of_decoding_chooses_an_id_that_the_tokenizer_lacks(tmp_path):
    model = tiny_models.build("gptj", vocab_size=300)
    model.lm_head.bias.data[257:] = 30
    with podtune.load(tiny_models.save(model, tmp_path), max_new_tokens=5) as loaded:
        for flags in ({}, {"num_beams": 3}, {"temperature": 1}, {"temperature": 1, "num_beams": 2}):
            assert max(loaded.generate("a", **flags)[0].token_ids) < 257


def test_nor_does_it_when_the_other_bans_are_lifted():
    ours = rules([0, 1], undecodable=[2], no_repeat_ngram_size=1)
    assert ours.apply(ours.initial, np.array([1.0, 2.0, 3.0])).tolist() == [1, 2, -np.inf]


CAPPED = """
import json, pathlib, resource, podtune
resource.setrlimit(resource.RLIMIT_AS, (3 * 2**30, 3 * 2**30))
huge, chinese = "word " * 4_000_000, "\\u8a9e" * 3_900_000
for model, chat in ("tiny", False), ("tiny", True), ("tiny-seq2seq", False):
    with podtune.load(model) as loaded:
        try:
            loaded.generate(huge, chat=chat)
        except podtune.InputError as error:
            print(error)
    for prompt, answer in (chinese, "a"), ("a", chinese):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        record = {"messages": turns} if chat else {"prompt": prompt, "completion": answer}
        pathlib.Path("data.jsonl").write_text(json.dumps(record, ensure_ascii=False), "utf-8")
        podtune.evaluate(model=model, data="data.jsonl")
"""


@pytest.mark.slow
def test_huge_texts_are_refused_or_cut_within_three_gibibytes(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", CAPPED], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The prompt has too many tokens (20,000,0") == 3
    assert done.stderr.count("was cut") == 6


def test_a_huge_prompt_is_refused_without_being_tokenised():
    with podtune.load("tiny") as model, pytest.raises(podtune.InputError, match="100,000 char"):
        model.generate("a" * 100_000)
