"""Quantised models give the answers of Transformers with the same rounded weights, at any tp."""

import copy

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from stepping import LENGTH, batch_for, reader_of, reference_logits

from modelling.quantization import CODES, MEANS, OFFSETS, SCALES, SPREADS, quantize, quantize_head
from podtune.device import Device
from podtune.errors import InputError
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from podtune.programs.scoring import ScoringProgram


def decoded(parts, shape, unit):
    codes = parts[CODES]
    if codes.shape[-1] == 16:
        codes = torch.stack([codes // 16**place % 16 for place in (3, 2, 1, 0)], -1).flatten(2)
    values = codes * parts[SCALES].float() + parts[OFFSETS].float()
    return values.reshape(shape[0], shape[1] // unit, -1)[..., :unit].reshape(shape)


def with_rounded_weights(model, bits):
    model = copy.deepcopy(model)
    head = model.lm_head.weight.detach()
    parts = quantize_head(head)
    model.lm_head.weight = torch.nn.Parameter(
        decoded(parts, head.shape, head.shape[1]) * parts[SPREADS] + parts[MEANS]
    )
    for name, module in model.base_model.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D") and name != "lm_head":
            weight = (
                module.weight.data.T if type(module).__name__ == "Conv1D" else module.weight.data
            )
            joins_heads = name.endswith(
                ("out_proj", "attn.c_proj", "attention.dense", "o_proj", ".o")
            )
            unit = {96: 32, 128: 64}.get(weight.shape[1], weight.shape[1])
            if joins_heads:
                unit = weight.shape[1] // model.config.num_attention_heads
            weight.copy_(decoded(quantize(weight, bits, unit), weight.shape, unit))
    return model


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    "family, name, tp",
    [
        *((family, "cpu", 3) for family in (*tiny_models.ALL_FAMILIES, "bart")),
        ("gptj", "cpu", 1),
        ("phi3", "cpu", 4),
        ("gemma3_text", "cpu", 3),
        ("flan_t5", "cpu", 3),
        ("qwen2", "ipu_model", 4),
        ("gpt2", "ipu_model", 1),
        ("gptj", "ipu_model", 2),
    ],
)
@pytest.mark.filterwarnings("ignore:.*four-bit weights in float32")
def test_generation_and_scores(family, name, tp, bits):
    is_older = family in (*tiny_models.ALL_FAMILIES, "bart")
    sizes = {} if is_older else {"d_ff" if "t5" in family else "intermediate_size": 96}
    model, device = tiny_models.build(family, **sizes), Device(name, "float32")
    config = device.model_config(model.config.to_dict(), tp, quantize=f"int{bits}")
    # LinearGQ works out the weights in float16.
    rounded, tolerance = (
        with_rounded_weights(model, bits),
        2e-2 if device.is_ipu and bits == 4 else 1e-3,
    )
    batch, examples = batch_for(model, 1)
    with torch.no_grad():
        logits, labels = reference_logits(rounded, examples)
        assert (logits - reference_logits(model, examples)[0]).abs().max() > 5 * tolerance
    with ScoringProgram(config, device, micro_batch_size=2, sequence_length=LENGTH) as program:
        program.load(reader_of(model))
        losses = program.score(batch).losses[batch.segments > 0]
    expected = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    np.testing.assert_allclose(losses, expected, atol=tolerance)

    prompt = torch.tensor([[5, 200, 7, 7, 31]])
    program = GenerationProgram(config, device, slots=1, capacity=config.max_positions)
    with program, torch.no_grad():
        program.load(reader_of(model))
        slots = Slots(program)
        found = [slots.prefill(0, prompt[0].tolist()), slots.extend({0: 9})[0]]
        if config.encoder:
            expected = rounded(prompt, decoder_input_ids=torch.tensor([[256, 9]])).logits[0]
        else:
            expected = rounded(F.pad(prompt, (0, 1), value=9)).logits[0, -2:]
    np.testing.assert_allclose(found, expected, atol=tolerance)


@pytest.mark.parametrize("bits, most", [(8, 0.006), (4, 0.088)])
def test_rounding_errors_are_as_small_as_the_bits_allow(bits, most):
    weight = torch.randn(300, 640, generator=torch.Generator().manual_seed(0))
    weight[0], weight[1] = 0, 0.5  # groups without a range
    errors = decoded(quantize(weight, bits, 640), weight.shape, 640) - weight
    assert not errors[:2].any()
    assert errors.std() < most  # Four bits from the least to the greatest would give 0.090.


def test_a_head_keeps_small_differences_in_the_weights_of_a_large_input():
    weight = torch.randn(500, 64, generator=torch.Generator().manual_seed(0))
    weight[:, 3] = 2 + weight[:, 3] / 1000
    parts = quantize_head(weight)
    errors = decoded(parts, weight.shape, 64) * parts[SPREADS] + parts[MEANS] - weight
    assert errors[:, 3].abs().max() < 2e-5


def test_a_weight_that_cannot_be_quantised_is_named():
    model, device = tiny_models.build("gptj"), Device("cpu", "float32")
    model.transformer.h[1].mlp.fc_in.weight.data[3, 4] = float("nan")
    config = device.model_config(model.config.to_dict(), 1, quantize="int8")
    refusal = pytest.raises(InputError, match=r"blocks.1.feed_forward.intermediate.*not finite")
    program = GenerationProgram(config, device, slots=1, capacity=config.max_positions)
    with program, refusal:
        program.load(reader_of(model))
