"""The model of memory, against the remote buffers that the programs really make."""

import math
from dataclasses import replace

import numpy as np
import popxl
import pytest
import tiny_models

from podtune.device import Device
from podtune.planning.job import Job
from podtune.planning.memory import Holders, footprint
from podtune.planning.shape import Shape
from podtune.programs.generation import GenerationProgram
from podtune.programs.training import AdamW, TrainingProgram

SIZES = {"batch_size": 8, "sequence_length": 32, "micro_batch_size": 2}


@pytest.fixture
def buffer_bytes(monkeypatch):
    """Gives the size, on one replica, of all the remote buffers made so far."""
    made, make = [], popxl.RemoteBuffer.__init__

    def recording(buffer, *arguments, **keywords):
        make(buffer, *arguments, **keywords)
        made.append(buffer)

    def size(buffer):
        dtype = buffer.tensor_dtype
        item = 2 if dtype.name == "bfloat16" else np.dtype(dtype.as_numpy()).itemsize
        return math.prod(buffer.tensor_shape) * buffer.entries * item

    monkeypatch.setattr(popxl.RemoteBuffer, "__init__", recording)
    return lambda: sum(map(size, made))


def job_for(family, device, training, tp, dp, dropout=0.0, pieces=1, **given):
    config = device.model_config(
        tiny_models.build(family).config.to_dict(), tp, dropout, dp, pieces
    )
    given.update(SIZES, attention_serialisation=pieces)
    return Job(Shape(config), training, device.name, device.precision, tp, dp, **given)


@pytest.mark.parametrize(
    "family, device, tp, dp, dropout, pieces, recompute",
    [
        ("gptj", Device("cpu", "float32"), 1, 1, 0.0, 1, False),
        ("gpt_neo", Device("cpu", "bfloat16"), 2, 2, 0.0, 1, True),
        ("gpt2", Device("cpu", "float16"), 2, 1, 0.1, 1, False),
        ("gpt_neox", Device("cpu", "bfloat16"), 1, 3, 0.0, 1, False),
        ("gptj", Device("ipu_hw", "float16"), 2, 2, 0.0, 2, False),
    ],
)
def test_training_buffers(family, device, tp, dp, dropout, pieces, recompute, buffer_bytes):
    sizes = {"micro_batches_per_pass": 2, "recompute": recompute}
    job = job_for(family, device, True, tp, dp, dropout, pieces, **sizes)
    TrainingProgram(
        job.shape.config, device, AdamW(), micro_batch_size=2, sequence_length=32, seed=0, **sizes
    )
    buffers = footprint(job, Holders()).buffers
    activations = buffers.pop("activations")
    # Small tensors, such as token ids and masks, are left out of the model.
    assert activations == pytest.approx(buffer_bytes() - sum(buffers.values()), rel=0.1)


def test_generation_buffers(buffer_bytes):
    device = Device("cpu", "float16")
    job = job_for("gpt_neo", device, False, tp=2, dp=2)
    GenerationProgram(job.shape.config, device, slots=job.batch_size)
    full = replace(job, sequence_length=job.shape.config.max_positions + 1)
    assert sum(footprint(full, Holders()).buffers.values()) == buffer_bytes()


@pytest.mark.parametrize("family", tiny_models.ALL_FAMILIES)
def test_parameters_are_counted_as_transformers_counts_them(family):
    job = job_for(family, Device("cpu", "float32"), True, tp=2, dp=1)
    assert job.shape.parameters == tiny_models.build(family).num_parameters()


def test_state_is_held_once_however_a_host_shares_it_out(gptj_job):
    for tp, dp, instances in [(1, 1, 1), (4, 1, 1), (2, 2, 1), (2, 2, 2), (1, 4, 4)]:
        sizes = {"micro_batch_size": 1, "micro_batches_per_pass": 1}
        job = gptj_job(tp=tp, dp=dp, instances=instances, **sizes)
        moments = footprint(job, Holders.in_a_process(job)).buffers["moments"]
        assert moments * instances == 8 * 6_050_882_784
