"""The model of memory, against the remote buffers that the programs really make."""

import math
from dataclasses import replace

import numpy as np
import popxl
import pytest
import tiny_models
import torch
from stepping import reader_of

from modelling import LoRA
from podtune.device import Device
from podtune.planning.memory import Holders, footprint
from podtune.planning.needs import Room, needs
from podtune.planning.workload import Shape, Workload
from podtune.programs.generation import GenerationProgram
from podtune.programs.scoring import ScoringProgram
from podtune.programs.training import AdamW, TrainingProgram
from popxl_torch.engine.backends.cpu import build

SIZES = {"batch_size": 8, "sequence_length": 32, "micro_batch_size": 2}


@pytest.fixture
def buffer_bytes(monkeypatch):
    """Gives the size, on one replica, of all the remote buffers made so far.

    Given a program, it leaves out those that its compiler found no use for.
    """
    made, make = [], popxl.RemoteBuffer.__init__

    def recording(buffer, *arguments, **keywords):
        make(buffer, *arguments, **keywords)
        made.append(buffer)

    def size(buffer):
        dtype = buffer.tensor_dtype
        item = 2 if dtype.name == "bfloat16" else np.dtype(dtype.as_numpy()).itemsize
        return math.prod(buffer.tensor_shape) * buffer.entries * item

    def total(program=None):
        steps = program._session._executable.program.walk() if program else ()
        used = {step.attrs.get("buffer") for step in steps}
        return sum(size(buffer) for buffer in made if not program or buffer._core in used)

    monkeypatch.setattr(popxl.RemoteBuffer, "__init__", recording)
    return total


def job_for(family, device, training, tp, dp, dropout=0.0, pieces=1, lora=None, **given):
    hf_config, shared = tiny_models.build(family).config.to_dict(), given.get("sequence_parallel")
    config = replace(device.model_config(hf_config, tp, dropout, dp, pieces, shared), lora=lora)
    given.update(SIZES, attention_serialisation=pieces)
    command = "finetune" if training else "evaluate" if given.pop("scoring", 0) else "generate"
    return Workload(Shape(config), command, device.name, device.precision, tp, dp, **given)


CPU, HALF, IPU = Device("cpu", "float32"), Device("cpu", "bfloat16"), Device("ipu_hw", "float16")


@pytest.mark.parametrize(
    "family, device, tp, dp, options",
    [
        ("gptj", CPU, 1, 1, {}),
        ("gpt_neo", HALF, 2, 2, {"recompute": True}),
        ("gpt2", Device("cpu", "float16"), 2, 1, {"dropout": 0.1}),
        ("gpt_neox", HALF, 1, 3, {}),
        ("gptj", IPU, 2, 2, {"pieces": 2}),
        ("gptj", IPU, 2, 1, {"pieces": 4}),
        ("gptj", HALF, 2, 2, {"lora": LoRA(1, 2)}),
        ("gpt2", IPU, 2, 2, {"lora": LoRA(1, 2), "recompute": True}),
        ("gpt_neo", CPU, 4, 1, {"sequence_parallel": True}),
        ("bart", CPU, 2, 1, {}),
        ("bart", HALF, 1, 1, {"dropout": 0.1}),
        ("pegasus", HALF, 4, 1, {"sequence_parallel": True}),
        ("llama", CPU, 1, 1, {}),
        ("llama", HALF, 3, 1, {"lora": LoRA(1, 2)}),  # a shard of padding
        ("llama", IPU, 4, 1, {}),  # two shards share each key head
        ("llama", IPU, 2, 1, {"lora": LoRA(1, 2), "pieces": 2}),
        ("qwen3", HALF, 2, 1, {"sequence_parallel": True}),
        ("gemma3_text", HALF, 2, 2, {}),
        ("gemma3_text", Device("ipu_hw", "float32"), 1, 1, {}),
        ("t5", CPU, 2, 1, {"dropout": 0.1}),
        ("t5", IPU, 1, 2, {}),
        ("flan_t5", IPU, 2, 1, {"pieces": 4}),
    ],
)
def test_training_buffers(family, device, tp, dp, options, buffer_bytes):
    sizes = {"micro_batches_per_pass": 2, "recompute": options.get("recompute", False)}
    job = job_for(family, device, True, tp, dp, **{**options, **sizes})
    program = TrainingProgram(
        job.shape.config, device, AdamW(), micro_batch_size=2, sequence_length=32, seed=0, **sizes
    )
    buffers = footprint(job, Holders()).buffers
    activations = buffers.pop("activations")
    # Small tensors, such as token ids and masks, are left out of the model.
    assert activations == pytest.approx(buffer_bytes(program) - sum(buffers.values()), rel=0.1)


@pytest.mark.parametrize("tp, dp, slices", [(16, 1, 16), (4, 1, 4), (12, 1, 1), (16, 8, 1)])
def test_a_pod_slices_an_unsplit_weight_over_all_its_holders_or_none(tp, dp, slices, gptj_job):
    sizes = {"micro_batch_size": 1, "micro_batches_per_pass": 1}
    job = gptj_job(device="ipu_hw", precision="float16", tp=tp, dp=dp, **sizes)
    elsewhere = replace(job, device="ipu_model", dp=1)
    moments = [footprint(each, Holders()).buffers["moments"] for each in (elsewhere, job)]
    # Each block has a norm's weight and bias, and an output bias. The last norm has two more.
    unsplit = (28 * 3 + 2) * 4096
    assert moments[0] - moments[1] == 8 * (unsplit - unsplit // slices)


@pytest.mark.parametrize(
    "family, device, tp, dp, options",
    [
        ("gptj", IPU, 4, 1, {}),
        ("gpt_neo", Device("ipu_model", "float16"), 1, 1, {}),  # master weights
        ("gpt_neo", IPU, 4, 2, {}),  # a padded vocabulary
        ("gpt2", IPU, 2, 2, {"lora": LoRA(1, 2)}),
        ("bart", IPU, 2, 2, {"scoring": True}),
        ("gpt_neo", IPU, 2, 2, {"num_beams": 1}),  # a tied head, held twice
        ("gptj", IPU, 2, 1, {"num_beams": 1, "quantize": "int4"}),
        ("llama", IPU, 4, 1, {"num_beams": 1, "quantize": "int8"}),
        ("gemma3_text", Device("ipu_hw", "float32"), 3, 1, {}),
        ("t5", IPU, 2, 2, {}),  # a table that all blocks share
    ],
)
def test_each_instance_holds_a_copy_of_every_variable(family, device, tp, dp, options):
    training = not options.keys() & {"scoring", "num_beams"}
    sizes = {"micro_batches_per_pass": 1, "recompute": True}
    job = job_for(family, device, training, tp, dp, instances=dp, **sizes, **options)
    config = replace(job.shape.config, weight_bits=job.weight_bits)
    rows = {"micro_batch_size": 2, "sequence_length": 32}
    if training:
        program = TrainingProgram(config, device, AdamW(), seed=0, **rows, **sizes)
    elif job.scoring:
        program = ScoringProgram(config, device, **rows)
    else:
        program = GenerationProgram(
            config, device, slots=job.batch_size, capacity=config.max_positions
        )
    size = sum(
        math.prod(variable.shape_on_host) * np.dtype(variable.dtype.as_numpy()).itemsize
        for variable in program._session.ir.main_graph.variables
    )
    (host,) = (need.parts for need in needs(job, Room()) if need.place == "host")
    assert host["copies of variables"] == job.instances * size


def test_frozen_weights_are_held_once_in_the_compute_precision(gptj_job):
    config = replace(gptj_job().shape.config, lora=LoRA(8, 16))
    sizes = {"micro_batch_size": 1, "micro_batches_per_pass": 1}
    job = gptj_job(shape=Shape(config), precision="bfloat16", tp=2, dp=2, **sizes)
    buffers = footprint(job, Holders.in_a_process(job)).buffers
    assert buffers["frozen weights"] == 2 * 6_050_882_784
    assert buffers["moments"] == 8 * 28 * 8 * (4 * 2 * 4096 + 2 * 5 * 4096)


@pytest.mark.parametrize("family", ["gpt_neo", "bart", "llama", "gemma3_text", "flan_t5"])
def test_scoring_buffers(family, buffer_bytes):
    job = job_for(family, HALF, False, tp=2, dp=2, scoring=True)
    ScoringProgram(job.shape.config, HALF, micro_batch_size=2, sequence_length=32)
    assert sum(footprint(job, Holders()).buffers.values()) == buffer_bytes()


@pytest.mark.parametrize(
    "family, tp, options",
    [
        ("gpt_neo", 2, {}),
        ("bart", 2, {"num_beams": 3}),
        ("gpt2", 2, {"quantize": "int8"}),
        ("gptj", 2, {"quantize": "int4"}),
        ("llama", 1, {"max_context": 33}),
        ("llama", 4, {"quantize": "int4"}),
        ("gemma3_text", 3, {}),
        ("t5", 2, {"num_beams": 2, "max_context": 2100}),  # longer than a usual request
    ],
)
def test_generation_buffers(family, tp, options, buffer_bytes):
    device = Device("cpu", "float16")
    job = job_for(family, device, False, tp, dp=2, offload="disk", **options)
    config, beams = replace(job.shape.config, weight_bits=job.weight_bits), job.num_beams
    capacity = job.max_context or config.max_positions
    GenerationProgram(config, device, slots=job.batch_size * beams, capacity=capacity, beams=beams)
    assert sum(footprint(job, Holders()).buffers.values()) == buffer_bytes()


def bytes_in(held):
    """Of a tensor, or of the tensors in a packed weight."""
    if isinstance(held, torch.Tensor):
        return held.nbytes
    return sum(map(bytes_in, getattr(held, "__dict__", {}).values()))


@pytest.mark.skipif(not build.instruction_sets(), reason="needs the C kernels")
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "family, options", [("gpt2", {}), ("llama", {}), ("llama", {"quantize": "int8"})]
)
def test_a_cpu_generates_in_float32_from_matrices_as_they_are_stored(family, options, stored):
    model = tiny_models.build(family, hidden_size=128, intermediate_size=256).to(stored)
    config = CPU.model_config(model.config.to_dict(), 1, **options)
    sizes = {"offload": "none", "is_stored_half": stored is not torch.float32, **options}
    job = Workload(Shape(config), "generate", "cpu", "float32", 1, 1, 1, 32, **sizes)
    with GenerationProgram(config, CPU, slots=1, capacity=32) as program:
        program.load(reader_of(model))
        resources = program._session._executable._resources.values()
        held = sum(bytes_in(t) for each in resources for t in getattr(each, "_held", {}).values())
    # Panels have some padding.
    assert footprint(job, Holders()).buffers["weights"] == pytest.approx(held, rel=0.03)


def test_a_cpu_pays_only_for_the_pages_that_get_written(gptj_job):
    def cached_positions(**changes):
        job = gptj_job(command="generate", batch_size=3, sequence_length=100, **changes)
        return footprint(job, Holders()).buffers["key-value cache"] / (28 * 2 * 4096 * 4)

    assert cached_positions() == cached_positions(max_context=200) == 3 * 112
    assert cached_positions(device="cuda", max_context=200) == 3 * 208 + 16


@pytest.mark.parametrize(
    "family", [*tiny_models.ALL_FAMILIES, *tiny_models.LLAMA_FAMILIES, *tiny_models.T5_FAMILIES]
)
def test_parameters_are_counted_as_transformers_counts_them(family):
    job = job_for(family, Device("cpu", "float32"), True, tp=2, dp=1)
    assert job.shape.parameters == tiny_models.build(family).num_parameters()


def test_state_is_held_once_however_a_host_shares_it_out(gptj_job):
    for tp, dp, instances in [(1, 1, 1), (4, 1, 1), (2, 2, 1), (2, 2, 2), (1, 4, 4)]:
        sizes = {"micro_batch_size": 1, "micro_batches_per_pass": 1}
        job = gptj_job(tp=tp, dp=dp, instances=instances, **sizes)
        moments = footprint(job, Holders.in_a_process(job)).buffers["moments"]
        assert moments * instances == 8 * 6_050_882_784
