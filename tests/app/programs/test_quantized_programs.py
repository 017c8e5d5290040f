"""Quantised models give the answers of Transformers with the same rounded weights, at any tp."""

import copy

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from stepping import LENGTH, batch_for, reader_of, reference_logits

from modelling import checkpoint_shapes
from modelling.quantization import HeadScheme
from modelling.tensors import restoring
from podtune.device import Device
from podtune.errors import InputError
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from podtune.programs.scoring import ScoringProgram


def with_rounded_weights(model, config):
    """test_quantization.py checks that `restore` gives what the codes stand for."""
    model, head = copy.deepcopy(model), HeadScheme(config.hidden_size)
    own = reader_of(model)
    read, table = restoring(config, own), head.restore(head.round(model.lm_head.weight.data))
    for name, tensor in {name: read(name) for name in checkpoint_shapes(config)}.items():
        assert (tensor - own(name)).norm() <= 1.6 / 2**config.weight_bits * own(name).norm()
        own(name).copy_(tensor)
    model.lm_head.weight = torch.nn.Parameter(table)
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
        with_rounded_weights(model, config),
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


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_a_weight_that_cannot_be_quantised_is_named(quantize):
    model, device = tiny_models.build("gptj"), Device("cpu", "float32")
    model.transformer.h[1].mlp.fc_in.weight.data[3, 4] = float("nan")
    config = device.model_config(model.config.to_dict(), 1, quantize=quantize)
    refusal = pytest.raises(InputError, match=r"blocks.1.feed_forward.intermediate.*not finite")
    program = GenerationProgram(config, device, slots=1, capacity=config.max_positions)
    with program, refusal:
        program.load(reader_of(model))
