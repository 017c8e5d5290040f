"""Decoding from a recording of its calls gives Transformers' logits, whatever happens meanwhile."""

import re

import numpy as np
import pytest
import tiny_models
import torch
from stepping import reader_of
from test_quantized_programs import with_rounded_weights

import popxl_torch
from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from popxl_torch.engine.backends.cpu import build, cpu_backend
from popxl_torch.engine.backends.cpu.library import Library
from popxl_torch.engine.backends.cpu.processor import Processor, this_processor
from popxl_torch.engine.compiler import capture
from popxl_torch.engine.runtime import executable


@pytest.fixture
def repeats(monkeypatch, threads):
    """Grows by one with each replay."""
    if not build.instruction_sets():
        pytest.skip("no header suits this processor")
    build.default_library()  # The trial of a new one replays too.
    found, call = [], Library.call

    def counting(library, name, *arguments):
        found.extend([1] * (name == "replay"))
        return call(library, name, *arguments)

    monkeypatch.setattr(Library, "call", counting)
    return found


def program_for(model, tp, slots=1, precision="float32", quantize="none"):
    device = Device("cpu", precision)
    config = device.model_config(model.config.to_dict(), tp, quantize=quantize)
    return GenerationProgram(config, device, slots=slots, capacity=config.max_positions)


def last_logits(model, source, tokens):
    if model.config.is_encoder_decoder:
        inputs = {"decoder_input_ids": torch.tensor([[tiny_models.EOS, *tokens]])}
        return model(torch.tensor([source]), **inputs).logits[0, -1].detach()
    return model(torch.tensor([source + tokens])).logits[0, -1].detach()


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize(
    "family", [*tiny_models.ALL_FAMILIES, "bart", "llama", "gemma3_text", "t5"]
)
def test_slots_forks_and_new_weights(family, tp, repeats):
    random = np.random.default_rng(0)
    sizes = {"hidden_size": 64, **({"decoder_ffn_dim": 128} if family == "bart" else {})}
    with program_for(tiny_models.build(family, **sizes), tp, slots=3) as program:
        cache = Slots(program)
        for seed in (0, 1):
            model = tiny_models.build(family, seed, **sizes)
            program.load(reader_of(model))
            prompts = {slot: random.integers(257, size=3 + slot).tolist() for slot in (0, 1)}
            added = {slot: [] for slot in prompts}
            for slot, prompt in prompts.items():
                cache.prefill(slot, prompt)
            for slots in ([0], [1], [0, 1], "fork", [2, 0, 1], [1, 2], [2], [0], [1, 0], [2]):
                if slots == "fork":
                    cache.fork({2: 1})
                    prompts[2], added[2] = prompts[1], added[1]
                    continue
                tokens = {slot: int(random.integers(257)) for slot in slots}
                for slot, logits in cache.extend(tokens).items():
                    added[slot] = [*added[slot], tokens[slot]]
                    expected = last_logits(model, prompts[slot], added[slot])
                    np.testing.assert_allclose(logits, expected, atol=1e-4)
    assert len(repeats) >= 2 * 7


def test_with_more_threads_than_heads_a_batch_changes_no_bit(repeats):
    torch.set_num_threads(5)
    model, found = tiny_models.build("gptj"), []
    with program_for(model, 1, slots=2) as program:
        program.load(reader_of(model))
        for slots in ([0], [0, 1]):
            cache = Slots(program)
            for slot in slots:
                cache.prefill(slot, range(20))
            found.append([cache.extend(dict.fromkeys(slots, token))[0] for token in (1, 2, 3)])
    np.testing.assert_array_equal(*found)


def decode_three(model, tp, **options):
    """Return the logits, and what the profile says of the loop. Profiling replays nothing."""
    with program_for(model, tp, **options) as program:
        cache = Slots(program)
        program.load(reader_of(model))
        cache.prefill(0, [5, 6])
        logits = [cache.extend({0: token})[0] for token in (1, 2, 3)]
        cache.prefill(0, [5, 6])
        with popxl_torch.profile() as profile:
            interpreted = [cache.extend({0: token})[0] for token in (1, 2, 3)]
    np.testing.assert_array_equal(logits, interpreted)
    (status,) = profile.loops.values()
    return logits, status


def assert_capture_changes_nothing(model, tp, options, tolerance, repeats, monkeypatch):
    """Compare with the kernels that the loop gets when it is not captured."""
    replayed, status = decode_three(model, tp, **options)
    assert (status, len(repeats)) == ("captured", 2)
    monkeypatch.setattr(capture, "_MOST_KEPT", 0)
    uncaptured, status = decode_three(model, tp, **options)
    assert (status, len(repeats)) == ("not captured: its results are too large to keep", 2)
    np.testing.assert_allclose(replayed, uncaptured, atol=tolerance)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("quantize", ["int4", "int8"])
@pytest.mark.parametrize("config", [{"hidden_size": 128, "num_attention_heads": 2}, {}], ids=str)
def test_quantised_weights_are_captured_even_with_padded_heads(config, quantize, tp, repeats):
    model = tiny_models.build("gpt2", **config)
    for block in model.transformer.h:  # or a wide model's attention would magnify each rounding
        block.attn.c_attn.weight.data *= (32 / model.config.hidden_size) ** 0.5
    logits, status = decode_three(model, tp, quantize=quantize)
    assert (status, len(repeats)) == ("captured", 2)
    rounded = with_rounded_weights(
        model, Device("cpu", "float32").model_config(model.config.to_dict(), 1, quantize=quantize)
    )
    expected = [last_logits(rounded, [5, 6], [1, 2, 3][:count]) for count in (1, 2, 3)]
    # The kernel rounds activations to 16 bits. Without it these logits are within 2e-5.
    np.testing.assert_allclose(logits, torch.stack(expected), atol=1e-3)


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_other_activations_are_captured(activation, repeats, monkeypatch):
    model = tiny_models.build("gpt2", activation_function=activation)
    assert_capture_changes_nothing(model, 1, {}, 1e-4, repeats, monkeypatch)


@pytest.mark.parametrize("precision, tolerance", [("float16", 5e-3), ("bfloat16", 4e-2)])
def test_capture_changes_nothing_in_half_precision(precision, tolerance, repeats, monkeypatch):
    """The tolerances are a few roundings of a logit, since PyTorch's small ops round otherwise."""
    if precision == "bfloat16" and this_processor().amx:  # The next test has its default route.
        choose_kernels_for(this_processor()._replace(amx=False), monkeypatch)
    model, options = tiny_models.build("gptj"), {"precision": precision}
    assert_capture_changes_nothing(model, 2, options, tolerance, repeats, monkeypatch)


def choose_kernels_for(processor, monkeypatch):
    backend = cpu_backend(processor, build.default_library())
    monkeypatch.setattr(executable, "default_backend", lambda: backend)


@pytest.mark.parametrize("weights", ["float32", "bfloat16", "float16", "int8", "int4"])
@pytest.mark.parametrize(
    "processor",
    [None, Processor(), Processor(avx512=True, bfloat16=True, amd=True)],
    ids=["this", "haswell", "zen4"],
)
def test_every_default_route_is_replayed(processor, weights, repeats, monkeypatch):
    """But for bfloat16 with AMX, which says why not."""
    if processor:
        choose_kernels_for(processor, monkeypatch)
    options = {"quantize" if "int" in weights else "precision": weights}
    _, status = decode_three(tiny_models.build("gpt2", hidden_size=128), 1, **options)
    uses_amx = weights == "bfloat16" and (processor or this_processor()).amx
    why_not = "not captured: packed_matmul at .+ uses the kernel onednn, which is not capturable"
    assert re.fullmatch(why_not if uses_amx else "captured", status)
    assert len(repeats) == 2 * (not uses_amx)
