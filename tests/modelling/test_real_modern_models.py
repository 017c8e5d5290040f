"""Real SmolLM2 and T5 weights beside Transformers in float32."""

import pytest
import torch
import transformers

import podtune

pytestmark = pytest.mark.slow

CHAT, T5S = "HuggingFaceTB/SmolLM2-135M-Instruct", ["google-t5/t5-small", "google/flan-t5-small"]
PROMPTS = ["translate English to German: The ferry leaves at six.", "What is the capital of Peru?"]


def reference(name):
    kind = "AutoModelForCausalLM" if name == CHAT else "AutoModelForSeq2SeqLM"
    model = getattr(transformers, kind).from_pretrained(name, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(name)


def greedy(model, tokenizer, prompt):
    if model.config.is_encoder_decoder:
        ids, given = tokenizer.encode(prompt), 1
    else:
        turn = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"]
        given = len(ids)
    mask = torch.ones(1, len(ids))
    output = model.generate(torch.tensor([ids]), attention_mask=mask, max_new_tokens=16)
    return output[0, given:].tolist()


def our_tokens(name, **options):
    with podtune.load(name, device="cpu", precision="float32", **options) as loaded:
        results = loaded.generate(PROMPTS, max_new_tokens=16, chat=name == CHAT)
    return [result.token_ids for result in results]


@pytest.mark.parametrize("name", [CHAT, *T5S])
def test_greedy_tokens_and_verify_at_tp_1_and_4(name, downloaded):
    model, tokenizer = reference(downloaded(name))
    expected = [greedy(model, tokenizer, prompt) for prompt in PROMPTS]
    for tp in (1, 4):
        assert our_tokens(name, tp=tp) == expected
        assert podtune.verify(model=name, tp=tp, precision="float32", sequence_length=24).passed


@pytest.mark.parametrize("name", T5S)
def test_a_t5_that_transformers_5_saved_again(name, downloaded, tmp_path):
    model, tokenizer = reference(downloaded(name))
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert our_tokens(tmp_path) == [greedy(model, tokenizer, prompt) for prompt in PROMPTS]
