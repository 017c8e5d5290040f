"""Encoder-decoders in both programs, against Transformers."""

import numpy as np
import pytest
import tiny_models
import torch
from stepping import reference_steps, train

from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram


def assert_follows_transformers(model, **options):
    expected, expected_weights = reference_steps(model, 2)
    results, weights = train(model, 2, **options)
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    # A key's bias has no gradient, so Adam moves it by rounding errors alone.
    names = [name for name in weights if "k_proj.bias" not in name]
    assert set(expected_weights) - set(weights) <= {"model.shared.weight"}
    for name in names:
        torch.testing.assert_close(weights[name], expected_weights[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", tiny_models.SEQ2SEQ_FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {"tp": 1},
        {"tp": 3, "micro_batch_size": 1, "micro_batches_per_pass": 2, "recompute": True},
        {"device": "ipu_model", "dp": 2, "pieces": 2},
    ],
    ids=str,
)
def test_steps_follow_transformers(family, options):
    assert_follows_transformers(tiny_models.build(family), **options)


@pytest.mark.parametrize(
    "family, config",
    [
        ("marian", {"share_encoder_decoder_embeddings": False}),
        ("bart", {"tie_word_embeddings": False}),
        ("bart", {"num_hidden_layers": 1, "decoder_layers": 3, "decoder_attention_heads": 2}),
    ],
    ids=str,
)
def test_the_two_sides_may_differ(family, config):
    assert_follows_transformers(tiny_models.build(family, **config))


def test_dropout_is_repeated_by_recomputation():
    model = tiny_models.build("bart")
    results, _ = train(model, 2, dropout=0.3)
    assert not np.allclose(results, train(model, 2)[0], rtol=1e-3)
    np.testing.assert_allclose(train(model, 2, dropout=0.3, recompute=True)[0], results, rtol=1e-4)


@pytest.mark.parametrize(
    "family, name, tp, dp",
    [("bart", "cpu", 1, 1), ("marian", "cpu", 3, 2), ("pegasus", "ipu_model", 2, 2)],
)
def test_cached_logits_match_transformers(family, name, tp, dp):
    model, device = tiny_models.build(family), Device(name, "float32")
    random = np.random.default_rng(0)
    sources = {slot: random.integers(257, size=n).tolist() for slot, n in enumerate((64, 1, 17))}
    targets = {slot: [model.config.decoder_start_token_id] for slot in sources}

    def check(found):
        for slot, logits in found.items():
            ids = [torch.tensor([tokens[slot]]) for tokens in (sources, targets)]
            expected = model(ids[0], decoder_input_ids=ids[1]).logits[0, -1]
            np.testing.assert_allclose(logits, expected.detach(), atol=1e-4)

    def decode(active):
        tokens = {slot: int(random.integers(257)) for slot in active}
        for slot, token in tokens.items():
            targets[slot] = [*targets[slot], token]
        check(slots.extend(tokens))

    config = device.model_config(model.config.to_dict(), tp, dp=dp)
    with GenerationProgram(config, device, slots=5, capacity=config.max_positions) as program:
        slots = Slots(program)
        program.load(model.state_dict().__getitem__)
        check({slot: slots.prefill(slot, source) for slot, source in sources.items()})
        decode([0, 1, 2])
        decode([2])
        slots.fork({4: 2})
        sources[4], targets[4] = sources[2], targets[2]
        sources[0], targets[0] = sources[0][:5], targets[0][:1]  # over a longer source
        check({0: slots.prefill(0, sources[0])})
        decode([0, 1, 2, 4])
        with pytest.raises(ValueError, match="64 positions, not 65"):
            slots.prefill(1, [0] * 65)
    if name == "cpu":
        copies = [s for s in program._session._executable.program.walk() if s.op.name == "copy"]
        assert not [step for step in copies if len(step.outputs[0].spec.shape) == 4]
