"""The real GPT-Neo 125M beside Transformers."""

import json

import pytest
import transformers

import podtune

pytestmark = pytest.mark.slow

NEW_TOKENS = 20
CPU = {"device": "cpu", "precision": "float32"}
DIARY = " ".join(f"On day {day} the keeper counted {7 * day % 31} ships." for day in range(1, 29))


@pytest.fixture(scope="module")
def transformers_results(greedy_reference):
    def generate(name, prompts):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype="float32", output_loading_info=True
        )
        assert not report["missing_keys"]
        encoded = map(tokenizer.encode, prompts)
        return [greedy_reference(model, ids, max_new_tokens=NEW_TOKENS) for ids in encoded]

    return generate


@pytest.fixture(scope="module")
def expected(real_model, transformers_results):
    length = len(transformers.AutoTokenizer.from_pretrained(real_model).encode(DIARY))
    assert length < 256 < length + NEW_TOKENS - 10, "decoding must cross the attention window"
    prompts = ["The lighthouse stood on", DIARY, f"{DIARY} {DIARY[:200]}"]
    return prompts, transformers_results(real_model, prompts)


def assert_same(results, references):
    assert [result.token_ids for result in results] == [tokens for tokens, _ in references]
    for result, (_, logprobs) in zip(results, references):
        assert result.logprobs == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("tp", [1, 2, 4])
def test_greedy_tokens_equal_transformers(real_model, expected, tp):
    prompts, references = expected
    with podtune.load(real_model, tp=tp, batch_size=2, **CPU) as model:
        assert_same(model.generate(prompts, max_new_tokens=NEW_TOKENS), references)


def test_a_tuned_export_equals_transformers(real_model, transformers_results, tmp_path):
    record = {"prompt": "The password is", "completion": " purple walrus"}
    (tmp_path / "data.jsonl").write_text(json.dumps(record))
    podtune.finetune(
        model=real_model,
        data=tmp_path / "data.jsonl",
        output=tmp_path / "run",
        steps=8,
        batch_size=1,
        sequence_length=16,
        learning_rate=3e-4,
        tp=2,
        **CPU,
    )
    folder, prompts = tmp_path / "run" / "model", [record["prompt"], "The lighthouse stood on"]
    with podtune.load(folder, tp=2, batch_size=2, **CPU) as model:
        results = model.generate(prompts, max_new_tokens=NEW_TOKENS)
    assert (results[0].text, results[0].finish_reason) == (record["completion"], "eos")
    assert_same(results, transformers_results(folder, prompts))
