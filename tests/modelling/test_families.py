"""Each family's layout and options against Transformers, at sizes that nothing divides."""

import functools
from dataclasses import replace

import numpy as np
import popxl
import pytest
import tiny_models
import torch
from harness import run_layer
from safetensors.torch import load_file

from modelling import GPTJConfig, GPTJDecoderBlockTP, GPTJLMHeadModelTP, checkpoint_shapes

IDS = np.random.default_rng(0).integers(257, size=(2, 13))
FUSED = ("gpt_neox", "gpt2", "codegen")
FF_SIZE = {"gpt_neo": "intermediate_size", "gpt_neox": "intermediate_size"}

each_family = pytest.mark.parametrize("family", tiny_models.ALL_FAMILIES)


def odd_model(family, heads=5, **options):
    sizes = {"hidden_size": 8 * heads, "num_attention_heads": heads}
    return tiny_models.build(family, **sizes, **{FF_SIZE.get(family, "n_inner"): 53}, **options)


def run_model(model, tp, device, upstream=None, **others):
    config = GPTJConfig.from_hf(model.config, tp, fused=device != "ipu_model")
    mapping = functools.partial(GPTJLMHeadModelTP.hf_mapping, config, module=model)
    return config, run_layer(GPTJLMHeadModelTP(config), device, mapping, IDS, upstream, **others)


def compare(model, tp, device):
    """The logits and the gradients within 1e-4, and the weights back bit for bit."""
    logits = model(torch.tensor(IDS)).logits.flatten(0, 1)
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(1)) / IDS.size
    logits.backward(upstream)
    config, outcome = run_model(model, tp, device, upstream)

    for output in outcome.outputs:
        np.testing.assert_allclose(output, logits.detach(), atol=1e-4, rtol=0)
    weights = dict(model.named_parameters())
    gradients = {name: weight.grad for name, weight in weights.items()}
    to_hf = functools.partial(GPTJLMHeadModelTP.to_hf, config, module=model)
    torch.testing.assert_close(to_hf(outcome.gradients), gradients, atol=1e-4, rtol=0)
    torch.testing.assert_close(to_hf(outcome.weights), weights, atol=0, rtol=0)


@each_family
@pytest.mark.parametrize("tp", [1, 2, 3, 4])
def test_odd_heads_units_and_vocabulary(family, tp, device):
    compare(odd_model(family), tp, device)


@pytest.mark.parametrize("family", FUSED)
@pytest.mark.parametrize("tp", [1, 2, 4, 8])
def test_fused_projections_of_eight_heads(family, tp):
    compare(odd_model(family, heads=8, num_hidden_layers=1), tp, "ipu_model")


@pytest.mark.parametrize("tp", [1, 2, 5])
def test_gpt2_with_25_heads(tp, device):
    compare(tiny_models.build("gpt2", hidden_size=50, num_attention_heads=25), tp, device)


@pytest.mark.parametrize("family", ["gpt_neox", "gpt2"])
@pytest.mark.parametrize("tp", [2, 4])
def test_large_output_biases_are_added_once(family, tp):
    model = tiny_models.build(family)
    ends = ("c_proj.bias", "dense.bias", "dense_4h_to_h.bias")
    biases = [weight for name, weight in model.named_parameters() if name.endswith(ends)]
    assert len(biases) == 4
    for bias in biases:
        bias.data *= 25
    compare(model, tp, "ipu_model")


@pytest.mark.parametrize(
    "family, options",
    [
        ("gpt_neox", {"use_parallel_residual": False, "rotary_pct": 1.0, "hidden_act": "relu"}),
        ("gpt_neox", {"attention_bias": False, "rotary_emb_base": 7, "layer_norm_eps": 0.1}),
        ("gpt_neox", {"tie_word_embeddings": True, "rotary_pct": 0.75}),
        ("gpt2", {"scale_attn_weights": False, "tie_word_embeddings": False}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "num_hidden_layers": 3}),
        ("gpt2", {"reorder_and_upcast_attn": True, "activation_function": "gelu"}),
        ("codegen", {"rotary_dim": 8, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_options_are_honoured(family, options, device):
    compare(tiny_models.build(family, **options), 2, device)


@each_family
def test_names_are_those_of_the_files(family, model_folder):
    model, saved = tiny_models.build(family), load_file(model_folder(family) / "model.safetensors")
    config = GPTJConfig.from_hf(model.config, 3)
    assert checkpoint_shapes(config) == {name: tuple(t.shape) for name, t in saved.items()}
    assert (config.family.head in saved) != config.tied_head
    assert config.family.architecture == type(model).__name__
    assert not any(map(config.family.is_stale, saved))

    with popxl.Ir(3).main_graph:
        variables = GPTJLMHeadModelTP(config).create_graph(popxl.constant(IDS))[0].init()
    arrays = GPTJLMHeadModelTP.hf_mapping(config, variables, saved)
    by_name = {name: arrays[variable] for name, variable in variables.to_dict().items()}
    torch.testing.assert_close(GPTJLMHeadModelTP.to_hf(config, by_name), saved, atol=0, rtol=0)


@pytest.mark.parametrize(
    "family, name",
    [
        ("gpt2", "h.11.attn.bias"),
        ("gpt2", "transformer.h.0.attn.masked_bias"),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias"),
        ("gpt_neox", "gpt_neox.layers.0.attention.masked_bias"),
        ("gpt_neox", "gpt_neox.layers.0.attention.rotary_emb.inv_freq"),
        ("codegen", "transformer.h.0.attn.causal_mask"),
    ],
)
def test_old_buffers_are_stale(family, name):
    assert GPTJConfig.from_hf({"model_type": family}).family.is_stale(name)


def test_a_fused_projection_with_rows_to_spare_is_refused():
    config = GPTJConfig.from_hf(tiny_models.build("codegen").config)
    with pytest.raises(ValueError, match=r"qkv_proj\.weight should have 96 rows, not 99"):
        config.family.stored("blocks.0.attention.qkv.weight").assemble([torch.zeros(99, 32)])


def test_the_layout_follows_a_changed_config():
    four, two = (
        GPTJConfig.from_hf(tiny_models.build("gpt_neox", num_attention_heads=heads).config)
        for heads in (4, 2)
    )
    changed, name = replace(four, heads=2, rotary_dim=8), "blocks.0.attention.qkv.bias"
    assert changed.family.stored(name) == two.family.stored(name) != four.family.stored(name)


@each_family
def test_padding_never_learns(family, device):
    model, labels = odd_model(family), np.roll(IDS, -1)
    config, outcome = run_model(model, 4, device, np.ones(IDS.size), labels=labels)
    padded = 0
    for name, parameter in GPTJLMHeadModelTP(config).parameters().items():
        if parameter.split:
            real = [parameter.shard(torch.ones(parameter.shape), index) for index in range(4)]
            is_padding = np.stack(real) == 0
            assert is_padding.any() and outcome.gradients[name][~is_padding].any()
            assert not outcome.gradients[name][is_padding].any(), name
            padded += 1
    assert padded >= 11


def test_two_norms_in_a_parallel_block_still_take_one_sum_forwards():
    config = GPTJConfig.from_hf(tiny_models.build("gpt_neox").config, 2)
    with popxl.Ir(2).main_graph:
        _, graph = GPTJDecoderBlockTP(config).create_graph(popxl.constant(np.zeros((4, 32))))
    names = [node.op.name for node in graph.graph._core.nodes]
    assert names.count("replicated_all_reduce_identical_grad_inputs") == 1
