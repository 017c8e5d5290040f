"""From the configs of Transformers to ours."""

from dataclasses import replace

import pytest
import transformers

from modelling import GPTJConfig

FORK = {
    "model_type": "gpt_neo",
    "jax": True,
    "rotary": True,
    "rotary_dim": 64,
    "num_layers": 28,
    "hidden_size": 4096,
    "vocab_size": 50400,
    "attention_types": [["global"], 28],
    "tie_word_embeddings": True,
}


@pytest.mark.parametrize("model_type", ["gptj", "gpt_neo"])
def test_absent_keys_mean_what_they_mean_to_transformers(model_type):
    spelled_out = GPTJConfig.from_hf(transformers.CONFIG_MAPPING[model_type]())
    assert GPTJConfig.from_hf({"model_type": model_type}) == spelled_out


def test_finetuneanons_config_is_gptj():
    official = GPTJConfig.from_hf(transformers.GPTJConfig())
    assert replace(GPTJConfig.from_hf(FORK), family=official.family) == official


@pytest.mark.parametrize(
    "options, tp, message",
    [
        ({"model_type": "llama"}, 1, "'llama' is not supported"),
        ({"model_type": "gptj"}, 17, "from 1 to 16"),
        ({"model_type": "gptj"}, 0, "from 1 to 16"),
        ({"model_type": "gptj", "activation_function": "mish"}, 1, "'mish' is not implemented"),
        ({"model_type": "gptj", "n_head": 15}, 1, "15 heads do not divide"),
        ({"model_type": "gptj", "rotary_dim": 7}, 1, "rotary_dim must be even"),
        ({"model_type": "gpt_neo", "attention_layers": ["global"]}, 1, "do not suit 24 layers"),
        ({**FORK, "jax": False}, 1, "jax and rotary both true"),
    ],
)
def test_what_cannot_run_is_refused_by_name(options, tp, message):
    with pytest.raises(ValueError, match=message):
        GPTJConfig.from_hf(options, tp)
