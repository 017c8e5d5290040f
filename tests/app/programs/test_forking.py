"""Sequences share the pages of a common start, and copy no more than they must."""

import numpy as np
import pytest
import tiny_models
import torch

from podtune.device import choose_device
from podtune.generation.slots import Slots
from podtune.model_files.source import open_model
from podtune.programs.generation import GenerationProgram


@pytest.fixture(scope="module")
def reference_and_folder(tmp_path_factory):
    model = tiny_models.build("gptj", max_position_embeddings=160)
    return model, tiny_models.save(model, tmp_path_factory.mktemp("forking"))


def loaded_program(folder, device_name, tp, dp, slots):
    source, device = open_model(str(folder)), choose_device(device_name, "float32")
    config = device.model_config(source.hf_config, tp, dp=dp)
    program = GenerationProgram(config, device, slots=slots, capacity=config.max_positions)
    return program, source.weights(config)


@pytest.mark.parametrize("device_name, tp, dp", [("cpu", 2, 2), ("ipu_model", 1, 1)])
def test_forked_slots_give_the_logits_of_their_whole_sequences(
    reference_and_folder, device_name, tp, dp
):
    reference, folder = reference_and_folder
    program, weights = loaded_program(folder, device_name, tp, dp, slots=3 * dp)
    random = np.random.default_rng(0)
    with program:
        weights.load_into(program)
        slots = Slots(program)
        texts = {copy: random.integers(256, size=[140, 5][copy]).tolist() for copy in range(dp)}
        for slot, text in texts.items():
            slots.prefill(slot, text)
        for _ in range(6):
            kept = [random.choice([s for s in texts if s % dp == copy]) for copy in range(dp)]
            parents = {slot: kept[slot % dp] for slot in range(3 * dp)}
            slots.fork(parents)
            texts = {slot: texts[parent] for slot, parent in parents.items()}
            for _ in range(random.integers(1, 3)):
                tokens = {slot: int(random.integers(256)) for slot in texts}
                texts = {slot: [*text, tokens[slot]] for slot, text in texts.items()}
                logits = slots.extend(tokens)
            for slot, text in texts.items():
                with torch.no_grad():
                    expected = reference(torch.tensor([text])).logits[0, -1]
                np.testing.assert_allclose(logits[slot], expected, atol=1e-4)


def test_only_a_shared_last_page_is_copied_and_the_cache_stays_where_it_is(reference_and_folder):
    program, weights = loaded_program(reference_and_folder[1], "cpu", 1, 1, slots=2)
    with program:
        weights.load_into(program)
        slots = Slots(program)
        slots.prefill(0, range(100))
        slots.fork({1: 0})
        slots.extend({0: 1, 1: 2})
        with torch.profiler.profile(record_shapes=True) as profile:
            slots.fork({1: 0})
            slots.extend({0: 1, 1: 2})
            slots.extend({0: 1, 1: 2})
        with pytest.raises(ValueError, match="keep its own sequence"):
            slots.fork({0: 1, 1: 0})
    calls = [(event.name, event.input_shapes) for event in profile.events()]
    assert sum(name == "aten::scatter_" for name, _ in calls) == 2 * program.config.layers
    copied = [np.prod(shapes[0]) for name, shapes in calls if name == "aten::copy_"]
    assert max(copied) < 161 * program.config.hidden_size


@pytest.mark.parametrize("device_name, dp", [("cpu", 1), ("cpu", 2), ("ipu_model", 1)])
def test_reused_pages_give_the_logits_of_the_whole_prompt(reference_and_folder, device_name, dp):
    """The cache has 20 pages, so these texts keep pushing each other out."""
    reference, folder = reference_and_folder
    program, weights = loaded_program(folder, device_name, 1, dp, slots=2 * dp)
    random = np.random.default_rng(0)
    texts, reused = random.integers(256, size=(4, 150)).tolist(), 0
    texts[1][:40] = texts[0][:40]
    texts[2][16:] = texts[0][16:]  # Equal pages after another start are not the same.
    with program:
        weights.load_into(program)
        slots = Slots(program)
        for _ in range(12):
            taken = [slots.take(1, 150)[0] for _ in range(2 * dp)]
            prompts = {slot: texts[random.integers(4)][: random.integers(1, 151)] for slot in taken}
            unread = {
                slot: slots.start(slot, prompt, reuse=True) for slot, prompt in prompts.items()
            }
            reused += sum(map(len, prompts.values())) - sum(map(len, unread.values()))
            for slot, logits in slots.extend(unread).items():
                expected = reference(torch.tensor([prompts[slot]])).logits[0, -1].detach()
                np.testing.assert_allclose(logits, expected, atol=1e-4)
            slots.release(taken)
        assert reused > 300
        slots.extend({0: slots.start(0, texts[3][:96], reuse=True)})
        assert len(slots.start(0, texts[3][:100], reuse=True)) == 4
        assert len(slots.start(0, texts[3][:96], reuse=True)) == 16  # Logits need a token.
        assert len(slots.start(0, texts[3][:100])) == 100
