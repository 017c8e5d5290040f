"""Decoding from a recording of its calls gives Transformers' logits, whatever happens meanwhile."""

import numpy as np
import pytest
import tiny_models
import torch
from stepping import reader_of

from podtune.device import Device
from podtune.programs.generation import GenerationProgram
from popxl_torch.engine.backends.cpu import compiled, matmul, packing
from popxl_torch.engine.compiler import replay


@pytest.fixture
def repeats(monkeypatch, threads):
    """Grows by one with each repeat. Tiny weights are packed for our kernel, as large ones are."""
    if compiled.kernel("small", "repeat") is None:
        pytest.skip("the kernels need AVX2 and a C compiler")
    monkeypatch.setattr(packing, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: False)
    found, kernel = [], compiled.kernel

    def counting(*names):
        function = kernel(*names)
        if names != ("small", "repeat"):
            return function
        return lambda *arguments: found.append(1) or function(*arguments)

    monkeypatch.setattr(compiled, "kernel", counting)
    return found


def program_for(model, tp, slots=1, precision="float32", quantize="none"):
    device = Device("cpu", precision)
    config = device.model_config(model.config.to_dict(), tp, quantize=quantize)
    return GenerationProgram(config, device, slots=slots)


def last_logits(model, source, tokens):
    if model.config.is_encoder_decoder:
        inputs = {"decoder_input_ids": torch.tensor([[tiny_models.EOS, *tokens]])}
        return model(torch.tensor([source]), **inputs).logits[0, -1].detach()
    return model(torch.tensor([source + tokens])).logits[0, -1].detach()


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("family", [*tiny_models.ALL_FAMILIES, "bart"])
def test_slots_forks_and_new_weights(family, tp, repeats):
    random = np.random.default_rng(0)
    sizes = {"hidden_size": 64, **({"decoder_ffn_dim": 128} if family == "bart" else {})}
    with program_for(tiny_models.build(family, **sizes), tp, slots=3) as program:
        for seed in (0, 1):
            model = tiny_models.build(family, seed, **sizes)
            program.load(reader_of(model))
            prompts = {slot: random.integers(257, size=3 + slot).tolist() for slot in (0, 1)}
            added = {slot: [] for slot in prompts}
            for slot, prompt in prompts.items():
                program.prefill(slot, prompt)
            for slots in ([0], [1], [0, 1], "fork", [2, 0, 1], [1, 2], [2], [0], [1, 0], [2]):
                if slots == "fork":
                    program.fork({2: 1})
                    prompts[2], added[2] = prompts[1], added[1]
                    continue
                tokens = {slot: int(random.integers(257)) for slot in slots}
                for slot, logits in program.decode(tokens).items():
                    added[slot] = [*added[slot], tokens[slot]]
                    expected = last_logits(model, prompts[slot], added[slot])
                    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert len(repeats) >= 2 * 7


@pytest.mark.parametrize(
    "options, config, is_repeated",
    [
        ({"quantize": "int4"}, {"hidden_size": 128, "num_attention_heads": 2}, True),
        ({"quantize": "int8"}, {}, False),  # Narrow heads are padded, by PyTorch.
        ({"precision": "bfloat16"}, {}, False),
        ({}, {"activation_function": "relu"}, False),
    ],
    ids=str,
)
def test_a_loop_with_other_work_stays_in_python(options, config, is_repeated, repeats, monkeypatch):
    model, results = tiny_models.build("gpt2", **config), []
    for most_kept in (replay._MOST_KEPT, 0):
        monkeypatch.setattr(replay, "_MOST_KEPT", most_kept)
        with program_for(model, 1, **options) as program:
            program.load(reader_of(model))
            program.prefill(0, [5, 6])
            results.append([program.decode({0: token})[0] for token in (1, 2, 3)])
    assert len(repeats) == 2 * is_repeated
    np.testing.assert_allclose(*results, atol=1e-3)
