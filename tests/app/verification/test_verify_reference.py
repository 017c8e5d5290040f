import weakref

import pytest
import tiny_models
import torch
from torch.testing import assert_close

from podtune.verification.reference import Reference

SEQUENCES = torch.randint(257, (2, 20), generator=torch.Generator().manual_seed(0))


def reference_of(model, read):
    sources = SEQUENCES.flip(0, 1) if model.config.is_encoder_decoder else None
    return Reference(model.config.to_dict(), "lm_head.weight", read, SEQUENCES, sources)


@pytest.mark.parametrize("family", ["gptj", "gpt_neo", "gpt2", "codegen", "bart", "pegasus"])
def test_layer_by_layer_equals_the_whole_model(family):
    model = tiny_models.build(family)
    reference = reference_of(model, model.state_dict().__getitem__)
    if model.config.is_encoder_decoder:
        logits = model(SEQUENCES.flip(0, 1), decoder_input_ids=SEQUENCES).logits
    else:
        logits = model(SEQUENCES).logits
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), SEQUENCES[:, 1:])
    loss.backward()
    expected = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    gradients = {}
    for index in range(len(reference.inputs)):
        for name, gradient in reference.compute_layer(index).weight_gradients.items():
            gradients[name] = gradients.get(name, 0) + gradient
    assert_close(reference.logits, logits)
    assert_close(gradients, expected)
    assert reference.loss == pytest.approx(loss.item())
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm()
    assert reference.gradient_norm == pytest.approx(norm.item())


def test_one_layer_of_weights_is_held_at_a_time():
    model = tiny_models.build("gptj", num_hidden_layers=4)
    storages, held = [], []

    def read(name):
        tensor = model.get_parameter(name).detach().numpy().copy()
        storages.append(weakref.ref(tensor))  # It lives as long as any view of its memory.
        held.append(sum(storage() is not None for storage in storages))
        return torch.from_numpy(tensor)

    reference_of(model, read)
    assert max(held) == len(list(model.transformer.h[0].parameters()))
