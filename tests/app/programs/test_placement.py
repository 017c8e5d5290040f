"""Where the programs keep their tensors: in files, or on an accelerator."""

import numpy as np
import pytest
import tiny_models
import torch
from stepping import program_for, random_batch, reference_steps, train
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from modelling import LoRA, initial_tensors
from podtune.device import Device
from podtune.generation.slots import Slots
from podtune.programs.generation import GenerationProgram
from popxl_torch.engine.backends.cpu import build, cpu_backend
from popxl_torch.engine.backends.cpu.processor import Processor
from popxl_torch.engine.runtime import executable, memory

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
aten = torch.ops.aten


def held_tensors(program):
    slots = [s for s in program._session._executable._resources.values() if hasattr(s, "_held")]
    return [tensor for each in slots for tensor in each._held.values()]


def assert_generates_like_transformers(model, device, dp=1, tolerance=1e-4):
    config = device.model_config(model.config.to_dict(), 2, dp=dp)
    prompts = {slot: list(range(slot, 3 + 9 * slot)) for slot in range(3)}
    with GenerationProgram(config, device, slots=3, capacity=config.max_positions) as program:
        program.load(model.state_dict().__getitem__)
        slots = Slots(program)
        logits = {slot: slots.prefill(slot, prompt) for slot, prompt in prompts.items()}
        for active in ([0, 1, 2], [2, 0], [1]):
            for slot in active:
                prompts[slot].append(int(logits[slot].argmax()))
            logits.update(slots.extend({slot: prompts[slot][-1] for slot in active}))
    for slot, prompt in prompts.items():
        expected = model(torch.tensor([prompt])).logits[0, -1].detach()
        np.testing.assert_allclose(logits[slot], expected, atol=tolerance)


@pytest.mark.parametrize("name", ["cpu", "ipu_model"])
def test_generation_shares_slots_among_copies(name):
    assert_generates_like_transformers(tiny_models.build("gpt_neo"), Device(name, "float32"), dp=2)


@pytest.mark.parametrize("dp", [1, 2])
def test_disk_offload_changes_no_result_and_leaves_no_file(dp, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "_SMALLEST_FILE", 256)
    model, device = tiny_models.build("gpt_neo"), Device("cpu", "float32", "disk", str(tmp_path))
    expected, _ = reference_steps(model, 3)
    with program_for(model, device, dp=dp) as program:
        program.load(model.state_dict().__getitem__)
        results = [program.step(random_batch(n)[0], n, 1e-2)[:2] for n in (1, 2, 3)]
        large = [t for t in held_tensors(program) if t.numel() * t.element_size() >= 256]
        assert len(large) > 100
        assert all(t.untyped_storage().filename for t in large)
        assert not list(tmp_path.iterdir())
    np.testing.assert_allclose(results, expected, rtol=1e-4)
    assert_generates_like_transformers(model, device, dp)


class Accelerator(TorchDispatchMode):
    """Makes `meta` stand for a GPU: it refuses mixed operands, and counts what the host reads."""

    def __init__(self):
        super().__init__()
        self.reads = self.products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {t.device.type for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)}
        if (
            func is aten._to_copy.default
            and args[0].is_meta
            and kwargs.get("device") == memory.HOST
        ):
            self.reads += 1
            return torch.ones(args[0].shape, dtype=args[0].dtype)
        if func is aten.copy_.default and args[1].is_meta and args[0].is_cpu:
            return args[0]
        assert len(devices) < 2 or func is aten.copy_.default, f"{func} mixes {devices}"
        if func in (aten.mm.default, aten.addmm.default, aten.addmm_.default):
            assert devices == {"meta"}
            self.products += 1
        return func(*args, **kwargs)


@pytest.mark.parametrize(
    "family, precision, offload, dp",
    [("gptj", "bfloat16", "none", 1), ("gpt_neo", "float32", "host", 2)],
)
def test_no_step_mixes_devices_or_reads_back_more_than_its_results(family, precision, offload, dp):
    model, device = tiny_models.build(family), Device("meta", precision, offload)
    config = device.model_config(model.config.to_dict(), 2, dp=dp)
    training, generation = (
        program_for(model, device, dp=dp),
        GenerationProgram(config, device, slots=2, capacity=config.max_positions),
    )
    with training, generation, Accelerator() as accelerator:
        training.load(model.state_dict().__getitem__)
        generation.load(model.state_dict().__getitem__)
        assert not training.step(random_batch(1, rows=2)[0], 1, 1e-2).skipped
        slots = Slots(generation)
        slots.prefill(0, [1, 2, 3])
        slots.extend({0: 4, 1: 5})
    assert accelerator.products > 50
    assert accelerator.reads == 4 * 2 * dp  # each replica's loss, norm and two sets of logits
    on_device = [tensor for tensor in held_tensors(training) if tensor.is_meta]
    assert bool(on_device) == (offload == "none")


def test_new_tokens_rows_read_nothing_more_back():
    model, lora = tiny_models.build("gptj"), LoRA(2, 4.0, tokens=(3, 256))
    with program_for(model, Device("meta", "bfloat16"), lora=lora) as program:
        first = initial_tensors(program.config, seed=0)
        program.load(first, "frozen")
        program.load(first)
        with Accelerator() as accelerator:
            assert not program.step(random_batch(1, rows=2)[0], 1, 1e-2).skipped
    assert accelerator.reads == 2 * 2  # each replica's loss and norm


@needs_gpu
@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize("offload", ["none", "host", "disk"])
def test_a_gpu_trains_and_generates_like_transformers(family, offload, tmp_path):
    model, device = tiny_models.build(family), Device("cuda", "float32", offload, str(tmp_path))
    results, _ = train(model, device=device, dp=2)
    np.testing.assert_allclose(results, reference_steps(model, 3)[0], rtol=1e-4)
    assert_generates_like_transformers(model, device)


@needs_gpu
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_a_gpu_repeats_its_dropout_in_half_precision(precision):
    options = {"device": "cuda", "precision": precision, "dropout": 0.1, "count": 1}
    model = tiny_models.build("gptj")
    expected, _ = train(model, **options)
    np.testing.assert_allclose(train(model, **options, recompute=True)[0], expected, rtol=0.02)


@pytest.mark.parametrize("family", tiny_models.FAMILIES)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_generation_stays_near_float32(family, precision):
    device = Device("cpu", precision)
    assert_generates_like_transformers(tiny_models.build(family), device, tolerance=0.1)


@pytest.mark.parametrize("precision, tolerance", [("float32", 1e-4), ("bfloat16", 0.02)])
@pytest.mark.parametrize(
    "processor", [Processor(avx512=True, bfloat16=True), Processor(amd=True)], ids=["avx512", "amd"]
)
def test_the_kernels_that_other_processors_prefer(processor, precision, tolerance, monkeypatch):
    backend = cpu_backend(processor, build.default_library())
    monkeypatch.setattr(executable, "default_backend", lambda: backend)
    for family in tiny_models.FAMILIES:
        model = tiny_models.build(family)
        results, _ = train(model, precision=precision)
        np.testing.assert_allclose(
            results[:, 0], reference_steps(model, 3)[0][:, 0], rtol=tolerance
        )
        assert_generates_like_transformers(model, Device("cpu", precision), tolerance=5 * tolerance)
