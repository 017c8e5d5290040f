"""Whole tiny models train and generate through the GPU's kernels, with Transformers' results."""

import numpy as np
import pytest
import tiny_models
import torch
from stepping import reader_of, reference_steps, train

from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from popxl_torch import fast

NORMS = {"gptj": "layer_norm", "llama": "rms_norm"}
GRADIENTS = "attention_gradients_given_output"


def ops_of(kernel, used):
    return {op for name, op in used if name == kernel}


@pytest.mark.parametrize("family", NORMS)
def test_training(family, gpu):
    model = tiny_models.build(family)
    with fast.kernels_used() as used:
        results, weights = train(model, count=1, device=gpu.type, tp=1, micro_batch_size=3)
    expected, trained = reference_steps(model, 1)
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    for name, weight in trained.items():  # Each moved by 0.01, as its gradient's sign says.
        torch.testing.assert_close(weights[name], weight.detach(), atol=2e-3, rtol=0)
    norm, gates = NORMS[family], {"gate", "gate_gradients"} if family == "llama" else set()
    passes = {norm, f"{norm}_gradients", "rotary_pos_embed", *gates}
    assert ops_of("triton", used) >= {"attention", GRADIENTS, "head_statistics", *passes}


def test_training_in_half_precision_split_and_recomputed(gpu):
    model = tiny_models.build("mistral", num_hidden_layers=1, head_dim=8, num_key_value_heads=4)
    with fast.kernels_used() as used:
        options = {"precision": "bfloat16", "micro_batch_size": 3, "recompute": True}
        results, _ = train(model, count=1, device=gpu.type, tp=2, **options)
    np.testing.assert_allclose(results, reference_steps(model, 1)[0], rtol=0.02)
    assert ("unrounded", "matmul_into") in used
    assert ops_of("varlen", used) >= {"attention", GRADIENTS}


def test_dropout_draws_the_masks_of_the_plain_forms(gpu):
    model = tiny_models.build("gptj", num_hidden_layers=1)
    options = {"count": 1, "tp": 1, "dropout": 0.2, "micro_batch_size": 3}
    with fast.kernels_used() as used:
        results, _ = train(model, device=gpu.type, **options)
    expected, _ = train(model, device=Device("cpu", "float32", kernels="plain"), **options)
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    assert ops_of("triton", used) >= {"dropout", "attention"}


def generate(model, device, quantize="none"):
    """Return two greedy continuations, and the logits before each of their tokens."""
    config = device.model_config(model.config.to_dict(), 1, quantize=quantize)
    texts, found = {0: [5, 6], 1: list(range(20, 26))}, []
    with GenerationProgram(config, device, slots=2, capacity=32) as program:
        program.load(reader_of(model))
        slots, new = Slots(program), texts
        for _ in range(2 if device.name == "cpu" else 20):  # A GPU has time to replay its graphs.
            logits = slots.extend(new)
            found.append([logits[slot] for slot in texts])
            new = {slot: [int(logits[slot].argmax())] for slot in texts}
            texts = {slot: text + new[slot] for slot, text in texts.items()}
    return list(texts.values()), np.array(found)


@pytest.mark.parametrize("family", NORMS)
def test_generation(family, gpu):
    model = tiny_models.build(family)
    with fast.kernels_used() as used:
        texts, logits = generate(model, Device(gpu.type, "float32"))
    for slot, text in enumerate(texts):
        expected = model(torch.tensor([text[:-1]])).logits[0, -len(logits) :].detach()
        np.testing.assert_allclose(logits[:, slot], expected, atol=1e-4)
    assert ops_of("triton", used) >= {"write_pages", "paged_attention", NORMS[family]}


def test_generation_with_quantised_weights(gpu):
    model = tiny_models.build("llama", num_hidden_layers=1)
    with fast.kernels_used() as used:
        _, logits = generate(model, Device(gpu.type, "float32"), "int4")
    _, expected = generate(model, Device(gpu.type, "float32", kernels="plain"), "int4")
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert ("triton", "quantized_matmul") in used
