"""LoRA in the training program, against PEFT, a step at a time."""

import copy
import warnings
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny_models
import torch
from stepping import program_for, reference_steps, train

from modelling import LoRA, ModelConfig, adapter_shapes, initial_tensors, trained_shapes

LORA = LoRA(rank=3, alpha=5.0)


def with_peft(model, lora):
    """With random adapters: a zero matrix would hide the other's gradient."""
    config = peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=list(lora.targets) or "all-linear"
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        adapted = peft.get_peft_model(copy.deepcopy(model), config).eval()
    generator = torch.Generator().manual_seed(1)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(0, 0.2, generator=generator)
    return adapted


def our_names(parameters):
    return {
        name.replace("base_model.model.", "", 1).replace(".default", ""): parameter.detach()
        for name, parameter in parameters
        if "lora_" in name
    }


def assert_follows_peft(family, lora, **options):
    model = tiny_models.build(family)
    adapted = with_peft(model, lora)
    expected, trained = reference_steps(adapted, 2)
    adapter = our_names(adapted.named_parameters())
    results, weights = train(model, 2, adapter, lora=lora, **options)
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    torch.testing.assert_close(weights, our_names(trained.items()), atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [*tiny_models.ALL_FAMILIES, *tiny_models.SEQ2SEQ_FAMILIES])
@pytest.mark.parametrize(
    "options",
    [{"tp": 3, "micro_batches_per_pass": 2}, {"device": "ipu_model", "dp": 2, "recompute": True}],
    ids=str,
)
def test_every_linear_follows_peft(family, options):
    assert_follows_peft(family, LORA, **options)


@pytest.mark.parametrize(
    "family, targets",
    [
        ("gptj", ("q_proj", "v_proj")),
        ("gpt_neo", ("attention.k_proj", "c_proj")),
        ("gpt2", ("mlp.c_proj",)),
        ("bart", ("encoder_attn.v_proj",)),
        ("bart", ("fc1",)),
    ],
)
def test_some_linears_follow_peft(family, targets):
    assert_follows_peft(family, replace(LORA, targets=targets), dp=2)


def test_many_tokens_at_once_add_the_adapters_products_in_place():
    assert_follows_peft("gpt2", LORA, micro_batch_size=4)
    program = program_for(tiny_models.build("gpt2"), lora=LORA, micro_batch_size=4)
    steps = program._session._executable.program.walk()
    assert (96, 64) in [
        step.outputs[0].spec.shape for step in steps if step.op.name == "matmul_into"
    ]


def test_sequence_parallelism_changes_nothing():
    assert_follows_peft("gptj", LORA, sequence_parallel=True)


@pytest.mark.parametrize("target", ["proj", "h.0.attn.q_proj", "ln_1"])
def test_an_unknown_target_is_refused_with_the_choices(target):
    config = ModelConfig.from_hf(tiny_models.build("gptj").config)
    with pytest.raises(ValueError, match=f"'{target}'.*q_proj, k_proj, v_proj, out_proj, fc_in"):
        replace(config, lora=replace(LORA, targets=(target,)))


def test_frozen_weights_have_no_gradients_masters_or_moments():
    program = program_for(tiny_models.build("gptj"), precision="bfloat16", lora=LORA)
    state = program._optimiser
    for tensors in (state.masters, state.gradients, *state.moments.values()):
        assert len(tensors._buffers) == 8
        assert all(".adapter." in name for name in tensors._buffers)
    steps = list(program._session._executable.program.walk())
    assert not {"head_gradients", "head_gradients_into"} & {step.op.name for step in steps}
    products = [step.outputs[0].spec.shape for step in steps if step.op.name.startswith("matmul")]
    assert all(48 in shape or min(shape) <= 3 * LORA.rank for shape in products), products


def test_a_new_adapter_starts_as_pefts_does_and_changes_nothing():
    model = tiny_models.build("gptj")
    config = replace(ModelConfig.from_hf(model.config), lora=LORA)
    theirs = our_names(with_peft(model, LORA).named_parameters())
    assert adapter_shapes(config) == trained_shapes(config)
    assert adapter_shapes(config) == {name: tuple(t.shape) for name, t in theirs.items()}
    draw = initial_tensors(config, seed=0)
    adapter = {name: draw(name) for name in theirs}
    for name, tensor in adapter.items():
        bound = tensor.shape[1] ** -0.5 if "lora_A" in name else 0
        assert 0.8 * bound <= tensor.abs().max() <= bound
    results, _ = train(model, 1, adapter, lora=LORA)
    assert results[0, 0] == pytest.approx(reference_steps(model, 1)[0][0, 0], rel=1e-5)


def test_dropout_acts_on_the_adapters_alone_and_is_repeated_by_recomputation():
    model, lora = tiny_models.build("gpt_neo"), replace(LORA, dropout=0.5)
    adapter = our_names(with_peft(model, LORA).named_parameters())
    results, _ = train(model, 2, adapter, lora=lora)
    assert not np.allclose(results, train(model, 2, adapter, lora=LORA)[0], rtol=1e-3)
    again, _ = train(model, 2, adapter, lora=lora, recompute=True, device="ipu_model")
    np.testing.assert_allclose(again, results, rtol=1e-4)
    silent = {name: tensor * ("lora_A" in name) for name, tensor in adapter.items()}
    loss = train(model, 1, silent, lora=lora)[0][0, 0]
    assert loss == pytest.approx(reference_steps(model, 1)[0][0, 0], rel=1e-5)
