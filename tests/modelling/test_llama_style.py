"""The Llama-style families' layers and options against Transformers."""

import functools
import json

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from harness import run_layer
from hypothesis import given
from hypothesis import strategies as st
from test_families import IDS, compare, run_model

from modelling import GPTJLMHeadModelTP, ModelConfig
from modelling.heads import Heads
from modelling.parallel import Parameter

each_family = pytest.mark.parametrize("family", tiny_models.LLAMA_FAMILIES)
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 32}


def grouped(heads, key_heads, family="llama", **options):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return tiny_models.build(family, hidden_size=4 * heads, head_dim=8, **sizes, **options)


@each_family
@pytest.mark.parametrize("tp", [1, 3, 4])
def test_logits_and_gradients(family, tp, device):
    compare(tiny_models.build(family), tp, device)


@pytest.mark.parametrize(
    "heads, key_heads, tp", [(8, 2, 8), (9, 3, 2), (9, 3, 9), (7, 1, 2), (10, 2, 4), (6, 2, 5)]
)
def test_groups_that_are_shared_or_padded(heads, key_heads, tp, device):
    model = grouped(heads, key_heads, "qwen3", attention_bias=True)
    compare(model, tp, device)
    config, outcome = run_model(model, tp, device, np.ones(IDS.size), labels=np.roll(IDS, -1))
    for name, parameter in GPTJLMHeadModelTP(config).parameters().items():
        if parameter.split:
            real = [parameter.shard(torch.ones(parameter.shape), index) for index in range(tp)]
            assert not outcome.gradients[name][np.stack(real) == 0].any(), f"{name} learns padding"


@given(st.integers(1, 5), st.integers(1, 7), st.integers(1, 6), st.data())
def test_every_element_of_grouped_heads_lies_on_exactly_one_shard(groups, group, size, data):
    heads = Heads(groups * group, groups, size, 0)
    shards = data.draw(st.integers(1, heads.query))
    for parts, split in (
        ("qkv", heads.column_split("qkv", shards)),
        ("q", heads.row_split(shards)),
    ):
        whole = torch.arange(1.0, 1 + heads.width(parts)).expand(heads.width(parts), -1)
        whole = whole if split.axis else whole.T
        parameter = Parameter(tuple(whole.shape), split)
        pieces = [parameter.shard(whole, index) for index in range(shards)]
        assert {tuple(piece.shape) for piece in pieces} == {parameter.shard_shape}
        assert sum(piece.count_nonzero() for piece in pieces) == whole.numel()
        assert torch.equal(parameter.join(pieces), whole)


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}),
        ("llama", {"num_key_value_heads": None, "pad_token_id": -1, "rms_norm_eps": 0.1}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen2", {"layer_types": ["sliding_attention", "full_attention"]}),
        ("phi3", {"partial_rotary_factor": 1.0, "sliding_window": None, "head_dim": 12}),
        ("gemma3_text", {"sliding_window": 4096, "attention_bias": True, "rope_theta": 50.0}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("gpt_neox", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
    ids=str,
)
def test_options_are_honoured(family, options, device):
    compare(tiny_models.build(family, **options), 2, device)


def logits_of(options, model, ids):
    config = ModelConfig.from_hf(options)
    mapping = functools.partial(GPTJLMHeadModelTP.hf_mapping, config, module=model)
    return run_layer(GPTJLMHeadModelTP(config), "ipu_model", mapping, ids).outputs[0]


@pytest.mark.parametrize(
    "family, kind, rope",
    [
        ("llama", "llama3", LLAMA3),
        ("llama", "linear", {"factor": 3.0}),
        ("qwen2", "yarn", {"factor": 8.0, ORIGINAL: 32}),
        ("llama", "yarn", {"factor": 4.0, "beta_fast": 8, "truncate": False, ORIGINAL: 64}),
        ("llama", "yarn", {"factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, ORIGINAL: 64}),
        ("phi3", "longrope", {"short_factor": [1, 2, 3, 4], "long_factor": [9] * 4}),
    ],
    ids=str,
)
def test_scaled_rotation_in_both_spellings(family, kind, rope):
    ids = np.random.default_rng(0).integers(257, size=(1, 200))
    common = {"max_position_embeddings": 256, "head_dim": 16}
    if family == "phi3":
        common = {"max_position_embeddings": 1024, "hidden_size": 64, ORIGINAL: 256}
    older = {"rope_scaling": {"rope_type": kind, **rope}, "rope_theta": 500_000.0}
    model = tiny_models.build(family, **common, **json.loads(json.dumps(older)))
    expected, newer = model(torch.tensor(ids)).logits[0].detach(), model.config.to_dict()
    assert newer["rope_parameters"]["rope_type"] == kind and "rope_scaling" not in newer
    plain = {**newer, "rope_parameters": None, "rope_theta": 500_000.0}
    exported = ModelConfig.from_hf(newer).family.older_spelling(newer)
    for options in (newer, {**plain, **older}, {**newer, **exported}, {**plain, **exported}):
        np.testing.assert_allclose(logits_of(options, model, ids), expected, atol=1e-4)
    assert not np.allclose(logits_of(plain, model, ids), expected, atol=1e-2)
    reread = transformers.AutoConfig.for_model(**json.loads(json.dumps({**newer, **exported})))
    assert {**reread.rope_parameters, "type": kind} == {**newer["rope_parameters"], "type": kind}


@each_family
def test_absent_keys_mean_what_they_do_in_transformers(family):
    spelt_out = transformers.AutoConfig.for_model(family)
    ours, theirs = ModelConfig.from_hf({"model_type": family}), ModelConfig.from_hf(spelt_out)
    assert (ours.attention_heads, ours.family) == (theirs.attention_heads, theirs.family)
    assert {**vars(ours), "key_value_heads": 0} == {**vars(theirs), "key_value_heads": 0}


@pytest.mark.parametrize("key", ["num_layers", "num_hidden_layers"])
def test_a_t5s_decoder_is_as_deep_as_transformers_makes_it(key):
    theirs, ours = (
        transformers.T5Config(**{key: 2}),
        ModelConfig.from_hf({"model_type": "t5", key: 2}),
    )
    assert (ours.encoder.layers, ours.layers) == (theirs.num_layers, theirs.num_decoder_layers)


def test_phi3s_own_code_is_the_network_that_transformers_has():
    published = {"model_type": "phi3", "auto_map": {"AutoModelForCausalLM": "a.Phi3ForCausalLM"}}
    assert ModelConfig.from_hf(published) == ModelConfig.from_hf({"model_type": "phi3"})


def test_rotations_that_change_with_the_length_hold_up_to_where_they_change():
    rope = {"type": "longrope", "short_factor": [1] * 48, "long_factor": [2] * 48}
    phi = {"model_type": "phi3", "max_position_embeddings": 131072, "rope_scaling": rope}
    assert ModelConfig.from_hf(phi).max_positions == 4096
    llama = {"model_type": "llama", "rope_scaling": {"type": "dynamic", "factor": 2.0}}
    assert ModelConfig.from_hf(llama) == ModelConfig.from_hf({"model_type": "llama"})


@pytest.mark.parametrize(
    "family, options, named",
    [
        ("llama", {"rope_scaling": {"rope_type": "proportional"}}, "'proportional'"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8}}, "low_freq_factor"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 0}}, "positive factors"),
        ("llama", {"rope_theta": 5, "rope_parameters": {"rope_theta": 6}}, "rope_theta is 5 and"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"num_key_value_heads": 5}, "32 query heads cannot be divided among 5"),
        ("llama", {"sliding_window": 100}, "sliding_window"),
        ("gptj", {"sliding_window": 100}, "sliding_window"),
        ("gpt2", {"attention_chunk_size": 100}, "attention_chunk_size"),
        ("gpt_neox", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("qwen2", {"layer_types": ["linear_attention"]}, "'linear_attention'"),
        ("qwen2", {"layer_types": ["sliding_attention"]}, "no sliding_window"),
        ("qwen3", {"per_layer_config": {"0": {"head_dim": 8}}}, "per_layer_config"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("t5", {"feed_forward_proj": "gated-mish"}, "'mish'"),
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_name(family, options, named):
    with pytest.raises(ValueError, match=named):
        ModelConfig.from_hf({"model_type": family, **options})
