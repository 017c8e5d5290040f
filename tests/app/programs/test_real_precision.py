"""Half-precision training of a real model, whose activations a random one does not imitate."""

from pathlib import Path

import numpy as np
import pytest

from podtune.data.batches import Batch
from podtune.device import Device
from podtune.model_files.source import open_model
from podtune.programs.training import AdamW, TrainingProgram

STEPS, LENGTH = 6, 64


@pytest.mark.slow
def test_bfloat16_losses_stay_within_two_percent_of_float32(real_model):
    source = open_model(real_model)
    prose = (Path(__file__).parents[2] / "modelling" / "prose.txt").read_text()
    rows = np.reshape(source.tokenizer.encode(prose)[: STEPS * (LENGTH + 1)], (STEPS, 1, -1))
    positions, losses = np.arange(LENGTH)[None], {}
    for precision in ("float32", "bfloat16"):
        device = Device("cpu", precision)
        config = device.model_config(source.hf_config, tp=2)
        with TrainingProgram(
            config, device, AdamW(), micro_batch_size=1, sequence_length=LENGTH, seed=0
        ) as program:
            source.weights(config).load_into(program)
            batches = (Batch(row[:, :-1], row[:, 1:], positions, positions * 0 + 1) for row in rows)
            losses[precision] = [program.step(b, n, 1e-4).loss for n, b in enumerate(batches, 1)]
        del program
    np.testing.assert_allclose(losses["bfloat16"], losses["float32"], rtol=0.02)
