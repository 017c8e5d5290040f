"""Sharing out the tokens between split regions changes no result."""

import numpy as np
import pytest
import tiny_models
import torch
from stepping import batch_for, program_for, reader_of


@pytest.mark.parametrize(
    "family, options",
    [
        ("gptj", {"tp": 2, "dropout": 0.2}),
        ("gpt_neox", {"tp": 4, "device": "ipu_model", "dropout": 0.2}),
        ("gpt_neo", {"tp": 3, "dp": 2, "recompute": True}),
        ("gpt2", {"tp": 3, "device": "ipu_model", "micro_batches_per_pass": 2}),
        ("bart", {"tp": 4, "dropout": 0.2}),
        ("pegasus", {"tp": 3, "device": "ipu_model"}),
    ],
    ids=str,
)
def test_losses_norms_and_weights_are_unchanged(family, options):
    model, outcomes = tiny_models.build(family), []
    extent = {"micro_batch_size": 1, "sequence_length": 23, "scores": True}  # which no tp divides
    for shared_out in (False, True):
        with program_for(model, sequence_parallel=shared_out, **extent, **options) as program:
            for kind in ("frozen", "weights"):
                program.load(reader_of(model), kind)
            batch, _ = batch_for(model, 1, length=23)
            results = [program.step(batch, number, 1e-2)[:2] for number in (1, 2)]
            moments = dict(program.tensors("first_moments"))
            outcomes.append((results, program.score(batch).losses, moments))
            rows = program._pass.traced[1].graph.graph.outputs[0].shape[0]
        assert rows == (-(-23 // options["tp"]) if shared_out else 23)
    whole, shared = outcomes
    np.testing.assert_allclose(shared[0], whole[0], rtol=1e-4)
    np.testing.assert_allclose(shared[1], whole[1], atol=1e-3)
    torch.testing.assert_close(shared[2], whole[2], atol=1e-6, rtol=1e-3)
