"""The programs on the Llama-style families and T5, beside Transformers."""

import numpy as np
import pytest
import stepping
import tiny_models
import torch

from modelling import checkpoint_shapes
from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram

FAMILIES = (*tiny_models.LLAMA_FAMILIES, *tiny_models.T5_FAMILIES)
each_layout = pytest.mark.parametrize(
    "name, tp", [(name, tp) for name in ("cpu", "ipu_model") for tp in (1, 3, 4)]
)


def assert_trains_alike(model, **options):
    expected, weights = stepping.reference_steps(model, 3)
    results, found = stepping.train(model, **options)
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    torch.testing.assert_close(found, weights, atol=3e-4, rtol=0)


@each_layout
@pytest.mark.parametrize("family", FAMILIES)
def test_three_steps(family, name, tp):
    assert_trains_alike(tiny_models.build(family), device=name, tp=tp)


@pytest.mark.parametrize("name, tp", [("cpu", 3), ("cpu", 4), ("cpu", 8), ("ipu_model", 8)])
def test_more_shards_than_key_heads(name, tp):
    model = tiny_models.build("llama", num_attention_heads=8, hidden_size=64)
    assert_trains_alike(model, device=name, tp=tp)


@pytest.mark.parametrize("family", ["gemma3_text", "flan_t5"])
@pytest.mark.parametrize(
    "options",
    [
        {"dp": 2, "sequence_parallel": True, "recompute": True},
        {"device": Device("cpu", "float32", offload="host"), "micro_batches_per_pass": 2},
        {"device": "ipu_model", "dp": 2, "pieces": 3, "sequence_parallel": True},
    ],
    ids=["sequence parallel", "offloaded", "in pieces"],
)
def test_the_ways_to_save_memory_change_nothing(family, options):
    assert_trains_alike(tiny_models.build(family), **options)


def test_t5_drops_out_alike_in_both_modes():
    model = tiny_models.build("t5")
    fast, strict = (
        stepping.train(model, 2, device=d, dropout=0.2)[0] for d in ("cpu", "ipu_model")
    )
    np.testing.assert_allclose(fast, strict, rtol=1e-4)
    assert not np.allclose(fast, stepping.train(model, 2)[0], rtol=1e-2)


def assert_decodes_alike(model, name, tp, lengths=(37, 1, 9)):
    device, random = Device(name, "float32"), np.random.default_rng(0)
    config = device.model_config(model.config.to_dict(), tp)
    prompts = {slot: random.integers(257, size=n).tolist() for slot, n in enumerate(lengths)}
    added = {slot: [] for slot in prompts}
    with GenerationProgram(
        config, device, slots=len(prompts), capacity=max(lengths) + 3
    ) as program:
        program.load({key: model.state_dict()[key] for key in checkpoint_shapes(config)}.get)
        slots = Slots(program)
        tokens = {slot: slots.start(slot, prompt) for slot, prompt in prompts.items()}
        for _ in range(4):
            for slot, logits in slots.extend(tokens).items():
                inputs = {"input_ids": torch.tensor([prompts[slot] + added[slot]])}
                if config.encoder:
                    target = torch.tensor([[tiny_models.EOS, *added[slot]]])
                    inputs = {
                        "input_ids": torch.tensor([prompts[slot]]),
                        "decoder_input_ids": target,
                    }
                np.testing.assert_allclose(
                    logits, model(**inputs).logits[0, -1].detach(), atol=1e-4
                )
                tokens[slot] = int(logits.argmax())
                added[slot].append(tokens[slot])


@each_layout
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_decoding_from_prompts_that_share_steps(family, name, tp):
    model = tiny_models.build(family)
    assert_decodes_alike(model, name, tp)


@pytest.mark.parametrize("name", ["cpu", "ipu_model"])
def test_scaled_rotation_with_the_cache(name):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    rope.update(original_max_position_embeddings=32, rope_theta=500_000.0)
    model = tiny_models.build("llama", rope_parameters=rope, max_position_embeddings=131072)
    assert_decodes_alike(model, name, 2, lengths=(200,))
