"""From the configs of Transformers to ours."""

from dataclasses import replace

import pytest
import transformers
from tiny_models import ALL_FAMILIES

from modelling import GPTJConfig, GPTJSelfAttentionTP
from modelling.families.finetuneanon import official_config, official_name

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


@pytest.mark.parametrize("model_type", ALL_FAMILIES)
def test_absent_keys_mean_what_they_mean_to_transformers(model_type):
    spelled_out = GPTJConfig.from_hf(transformers.CONFIG_MAPPING[model_type]())
    assert GPTJConfig.from_hf({"model_type": model_type}) == spelled_out


def test_finetuneanons_config_is_gptj():
    official = GPTJConfig.from_hf(transformers.GPTJConfig())
    assert replace(GPTJConfig.from_hf(FORK), family=official.family) == official
    translated = transformers.GPTJConfig.from_dict(official_config(FORK))
    assert GPTJConfig.from_hf(translated) == official


@pytest.mark.parametrize(
    "fork, official",
    [
        ("transformer.h.12.attn.attention.k_proj.weight", "transformer.h.12.attn.k_proj.weight"),
        ("h.0.mlp.c_fc.bias", "h.0.mlp.fc_in.bias"),
        ("h.0.mlp.c_proj.weight", "h.0.mlp.fc_out.weight"),
        ("h.0.mlp.0.c_proj.weight", "h.0.mlp.0.c_proj.weight"),
        ("lm_head.weight", "lm_head.weight"),
    ],
)
def test_finetuneanons_names_are_translated(fork, official):
    assert official_name(fork) == official


@pytest.mark.parametrize(
    "options",
    [
        {"rotary_pct": 0.5, "rotary_emb_base": 500, "rope_scaling": None},
        {
            "rotary_pct": 0.5,
            "rotary_emb_base": 500,
            "partial_rotary_factor": 0.5,
            "rope_theta": 500,
        },
        {
            "rope_parameters": {
                "rope_type": "default",
                "partial_rotary_factor": 0.5,
                "rope_theta": 500,
            }
        },
    ],
    ids=["early 4", "late 4", "5"],
)
def test_each_spelling_of_the_rotation_is_read(options):
    config = GPTJConfig.from_hf({"model_type": "gpt_neox", **options})
    assert (config.rotary_dim, config.rotary_base) == (48, 500)


@pytest.mark.parametrize("model_type", ALL_FAMILIES)
def test_common_names_stand_for_a_familys_own(model_type):
    options = {"model_type": model_type, "num_attention_heads": 8, "hidden_size": 1024}
    theirs = transformers.CONFIG_MAPPING[model_type].from_dict(dict(options))
    assert GPTJConfig.from_hf(options) == GPTJConfig.from_hf(theirs)
    assert GPTJConfig.from_hf(options).head_size == 128


@pytest.mark.parametrize("base", [FORK, *({"model_type": kind} for kind in ALL_FAMILIES)])
def test_unimplemented_options_are_refused_in_every_family(base):
    read = official_config if base is FORK else GPTJConfig.from_hf
    scaling = "proportional" if base["model_type"] == "gpt_neox" else "linear"
    for option, harmless, value in [
        ("add_cross_attention", False, True),
        ("auto_map", {"AutoTokenizer": ["a.B", None]}, {"AutoModelForCausalLM": "a.B"}),
        ("is_causal", True, False),
        ("is_encoder_decoder", False, True),
        ("pruned_heads", {}, {"0": [1]}),
        ("quantization_config", None, {"quant_method": "gptq"}),
        ("rope_parameters", {"rope_type": "default"}, {"rope_type": scaling, "factor": 2.0}),
        ("rope_scaling", None, {"type": scaling, "factor": 2.0}),
        ("rope_scaling", None, "linear"),
    ]:
        assert read({**base, option: harmless}) == read(base)
        with pytest.raises(ValueError, match=option):
            read({**base, option: value})


@pytest.mark.parametrize(
    "options, tp, message",
    [
        ({"model_type": "mamba"}, 1, "'mamba' is not supported"),
        ({"model_type": "gptj"}, 17, "from 1 to 16"),
        ({"model_type": "gptj", "layer_norm_epsilon": "1e-5"}, 1, "epsilon must be a number"),
        ({"model_type": "gpt_neo", "attention_dropout": None}, 1, "attention dropout must be"),
        ({"model_type": "gptj"}, 0, "from 1 to 16"),
        ({"model_type": "gptj", "activation_function": "mish"}, 1, "'mish' is not implemented"),
        ({"model_type": "gptj", "n_head": 15}, 1, "15 heads do not divide"),
        ({"model_type": "gptj", "rotary_dim": 7}, 1, "rotary_dim must be even"),
        ({"model_type": "gpt_neo", "attention_layers": ["global"]}, 1, "do not suit 24 layers"),
        ({**FORK, "jax": False}, 1, "jax and rotary both true"),
        ({"model_type": "codegen", "head_dim": 256}, 1, "head_dim.*CodeGen2"),
        ({"model_type": "codegen", "n_embd": 30, "n_head": 5}, 1, "multiple of 4, not 30"),
        ({"model_type": "gpt_neox", "head_dim": 32}, 1, "sets head_dim"),
        ({"model_type": "gpt_neox", "rotary_pct": 0}, 1, "rotary_pct .* turns 0 channels"),
        ({"model_type": "gpt_neox", "rotary_emb_base": 0}, 1, "base must be positive"),
        (
            {"model_type": "gpt_neox", "rotary_pct": 1, "partial_rotary_factor": 0.5},
            1,
            "partial_rotary_factor is 0.5 and rotary_pct is 1",
        ),
    ],
)
def test_what_cannot_run_is_refused_by_name(options, tp, message):
    with pytest.raises(ValueError, match=message):
        GPTJConfig.from_hf(options, tp)


def test_a_models_name_is_no_config():
    with pytest.raises(TypeError, match=r"`model\.config`, not a str"):
        GPTJConfig.from_hf("EleutherAI/gpt-j-6b")


@pytest.mark.parametrize("tp, held", [(1, 16), (4, 4), (5, 4), (7, 3), (16, 1)])
def test_the_weights_and_the_cache_of_a_shard_hold_the_same_whole_heads(tp, held):
    config = GPTJConfig.from_hf({"model_type": "gptj"}, tp)
    parameters = GPTJSelfAttentionTP(config).parameters()
    assert parameters["qkv.weight"].shard_shape == (4096, 3 * held * 256)
    assert parameters["output.weight"].shard_shape == (held * 256, 4096)
    assert config.attention_heads.per_shard("kv", tp) == [held, held]
