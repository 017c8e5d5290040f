"""Real weights beside Transformers in float32. `prose.txt` is model-written."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from harness import greedy_tokens, run_layer

import podtune
from modelling import GPTJConfig, GPTJLMHeadModelTP
from popxl_torch import fast

pytestmark = pytest.mark.slow

MODELS = [
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
    "EleutherAI/gpt-neo-125m",
]
PROSE = Path(__file__).with_name("prose.txt").read_text()
PROMPTS = ["The lighthouse stood on", PROSE[:300]]
NEW_TOKENS = 20


def reference(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return model, transformers.AutoTokenizer.from_pretrained(name)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_at_tp_1_and_5(name, downloaded):
    model, tokenizer = reference(downloaded(name))
    expected = [greedy_tokens(model, tokenizer.encode(prompt), NEW_TOKENS) for prompt in PROMPTS]
    for tp in (1, 5):
        with podtune.load(name, tp=tp, batch_size=2, device="cpu", precision="float32") as loaded:
            results = loaded.generate(PROMPTS, max_new_tokens=NEW_TOKENS)
        for result, (tokens, logprobs) in zip(results, expected):
            assert result.token_ids == tokens
            assert result.logprobs == pytest.approx(logprobs, abs=1e-2)


@pytest.mark.parametrize("name", [*MODELS, "EleutherAI/pythia-160m"])
def test_bfloat16_perplexity_is_within_two_percent(name, downloaded):
    model, tokenizer = reference(downloaded(name))
    tokens = np.array(tokenizer.encode(PROSE))
    ids, labels = tokens[:-1], tokens[1:]

    def perplexity(logits):
        return F.cross_entropy(torch.as_tensor(logits), torch.tensor(labels)).exp().item()

    def outputs(config, **others):
        layer = GPTJLMHeadModelTP(config)
        layer.skip_initialisation()
        mapping = functools.partial(layer.hf_mapping, config, module=model)
        return run_layer(layer, fast.Device("cpu"), mapping, ids, **others).outputs[0]

    with torch.no_grad():
        expected = perplexity(model(torch.tensor(ids)[None]).logits[0])
    config = GPTJConfig.from_hf(model.config, dtype=fast.bfloat16, fused=True)
    training = np.exp(outputs(config, labels=labels).mean())
    generation = perplexity(outputs(replace(config, tied_head=False)))  # as its program unties it
    print(
        f"{name}: {expected:.2f}, {training / expected - 1:+.2%}, {generation / expected - 1:+.2%}"
    )
    assert [training, generation] == pytest.approx([expected, expected], rel=0.02)
