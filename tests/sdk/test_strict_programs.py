"""Strict mode finds no fault in podtune's programs as a pod runs them."""

from dataclasses import replace

import pytest
import tiny_models

from modelling import LoRA
from podtune.device import Device
from podtune.programs.generation import GenerationProgram
from podtune.programs.training import AdamW, TrainingProgram

POD = Device("ipu_hw", "float16")


def config_of(family, **options):
    return POD.model_config(tiny_models.build(family).config.to_dict(), tp=2, dp=2, **options)


@pytest.mark.parametrize(
    "family, lora, options",
    [
        ("gptj", None, {"dropout": 0.1, "attention_serialisation": 2}),
        ("gpt2", LoRA(2, 4, tokens=(3, 256)), {"sequence_parallel": True}),
        ("bart", None, {}),
    ],
)
def test_training(family, lora, options):
    config = replace(config_of(family, **options), lora=lora)
    sizes = {"micro_batch_size": 1, "sequence_length": 8, "micro_batches_per_pass": 2}
    program = TrainingProgram(config, POD, AdamW(), seed=0, recompute=True, scores=True, **sizes)
    assert program._session._strict


@pytest.mark.parametrize("family", ["gptj", "bart"])
def test_generation(family):
    config = config_of(family)
    assert GenerationProgram(config, POD, slots=2, capacity=config.max_positions)._session._strict
