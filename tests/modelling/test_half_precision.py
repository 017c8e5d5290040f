"""Half precision on a tiny model with Pythia's two traits, either of which would ruin it."""

import functools

import numpy as np
import popxl
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from harness import run_layer

from modelling import GPTJConfig, GPTJLMHeadModelTP
from popxl_torch import fast

IDS = np.random.default_rng(0).integers(257, size=(2, 13))
LABELS = np.roll(IDS, -1)

each_half = pytest.mark.parametrize(
    "dtype, target",
    [(fast.bfloat16, fast.Device("cpu")), (popxl.float16, "ipu_model")],
    ids=["bfloat16", "float16"],
)


def model_with_offsets(**options):
    """Its weights are exact in both half types, so any error comes from the activations."""
    model = tiny_models.build("gpt_neox", **options)
    with torch.no_grad():
        for layer in model.gpt_neox.layers:
            layer.attention.query_key_value.bias.view(4, 3, 8)[:, 1, 4:] = 4096
        model.gpt_neox.final_layer_norm.bias += 4
        model.get_output_embeddings().weight += 8
        for weight in model.parameters():
            weight.copy_(weight.bfloat16().half())
    return model.double()


def run(model, dtype, target, *upstream, **labels):
    config = GPTJConfig.from_hf(model.config, 2, dtype, fused=target != "ipu_model")
    mapping = functools.partial(GPTJLMHeadModelTP.hf_mapping, config, module=model)
    return config, run_layer(GPTJLMHeadModelTP(config), target, mapping, IDS, *upstream, **labels)


@each_half
def test_losses_and_gradients(dtype, target):
    model = model_with_offsets(vocab_size=258)
    logits = model(torch.tensor(IDS)).logits.flatten(0, 1)
    assert logits.min() > 900
    losses = F.cross_entropy(logits, torch.tensor(LABELS).flatten(), reduction="none")
    losses.sum().backward()

    config, outcome = run(model, dtype, target, np.ones(IDS.size), labels=LABELS)
    np.testing.assert_allclose(outcome.outputs[0], losses.detach(), atol=0.15)
    gradients = GPTJLMHeadModelTP.to_hf(config, outcome.gradients, model)
    for name, weight in model.named_parameters():
        assert (gradients[name] - weight.grad).norm() < 0.1 * weight.grad.norm(), name


@each_half
def test_logits(dtype, target):
    model = model_with_offsets()
    expected = model(torch.tensor(IDS)).logits.flatten(0, 1).log_softmax(1)
    _, outcome = run(model, dtype, target)
    found = torch.tensor(outcome.outputs[0]).double().log_softmax(1)
    torch.testing.assert_close(found, expected, atol=0.15, rtol=0)


@pytest.mark.parametrize(
    "family, tied, labelled, wide",
    [
        ("gpt_neox", False, False, {"head.weight"}),
        ("gpt_neox", False, True, set()),
        ("gpt2", False, False, {"head.weight"}),
        ("gpt2", True, False, set()),
        ("gptj", False, False, set()),
    ],
)
def test_only_a_head_that_gives_offset_logits_is_held_in_float32(family, tied, labelled, wide):
    hf_config = tiny_models.build(family, tie_word_embeddings=tied).config
    layer = GPTJLMHeadModelTP(GPTJConfig.from_hf(hf_config, dtype=popxl.float16))
    with popxl.Ir().main_graph:
        labels = popxl.constant(LABELS) if labelled else None
        factories, _ = layer.create_graph(popxl.constant(IDS), labels=labels)
    assert {name for name, f in factories.to_dict().items() if f.dtype != popxl.float16} == wide
