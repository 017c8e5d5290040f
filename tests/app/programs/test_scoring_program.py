"""Each token's loss and first choice, against Transformers."""

import numpy as np
import pytest
import tiny_models
import torch
import torch.nn.functional as F
from stepping import LENGTH, batch_for, program_for, reference_logits, train

from podtune.device import Device
from podtune.programs.scoring import ScoringProgram


def assert_scores_match(program, model):
    batch, examples = batch_for(model, 1, rows=5)
    real = batch.segments > 0
    with torch.no_grad():
        logits, labels = reference_logits(model, examples)
    labels = torch.where((labels >= 0) & (labels % 2 == 0), logits.argmax(1), labels)
    batch.labels[real] = labels
    batch.labels[1] = -1
    labels = torch.tensor(batch.labels[real]).long()
    losses, hits = program.score(batch)
    expected = F.cross_entropy(logits, labels, ignore_index=-1, reduction="none")
    np.testing.assert_allclose(losses[real], expected, atol=1e-4)
    np.testing.assert_array_equal(hits[real], logits.argmax(1) == labels)
    assert 0 < hits.sum() < (labels >= 0).sum()
    assert not losses[~real].any() and not hits[~real].any()


@pytest.mark.parametrize("family", ["gptj", "gpt2", "bart"])
@pytest.mark.parametrize("name, tp, dp", [("cpu", 1, 1), ("cpu", 3, 2), ("ipu_model", 2, 3)])
def test_scores_match_transformers(family, name, tp, dp):
    model, device = tiny_models.build(family), Device(name, "float32")
    config = device.model_config(model.config.to_dict(), tp, dropout=0.5, dp=dp)
    with ScoringProgram(config, device, micro_batch_size=2, sequence_length=LENGTH) as program:
        program.load(model.state_dict().__getitem__)
        assert_scores_match(program, model)


@pytest.mark.parametrize("name", ["cpu", "ipu_model"])
def test_training_scores_its_current_weights_without_dropout_or_a_trace(name):
    model = tiny_models.build("gpt_neo")
    options = {"device": name, "dp": 2, "dropout": 0.3, "micro_batches_per_pass": 2}
    expected, _ = train(model, 2, **options)
    with program_for(model, scores=True, **options) as program:
        program.load(model.state_dict().__getitem__)
        program.step(batch_for(model, 1)[0], 1, 1e-2)
        model.load_state_dict(dict(program.tensors()), strict=False)
        assert_scores_match(program, model)
        assert program.step(batch_for(model, 2)[0], 2, 1e-2)[:2] == tuple(expected[1])
