import json
from dataclasses import replace
from pathlib import Path

import pytest

from modelling import ModelConfig
from podtune.planning.workload import Shape, Workload

SHAPE = Path(__file__).resolve().parents[3] / "config" / "gpt-j-6b.json"


@pytest.fixture(scope="session")
def gptj_shape():
    return str(SHAPE)


@pytest.fixture(scope="session")
def gptj_job():
    """Makes a job for GPT-J 6B: by default, fine-tuning on one CPU replica in float32."""
    shape = Shape(ModelConfig.from_hf(json.loads(SHAPE.read_text())))
    sizes = {"tp": 1, "dp": 1, "batch_size": 8, "sequence_length": 512, "ipu_memory": 900}
    job = Workload(shape, "finetune", "cpu", "float32", **sizes)
    return lambda **changes: replace(job, **changes)
