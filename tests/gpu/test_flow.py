"""CUDA graphs, pinned offload and NCCL, on real GPUs."""

import gc
import os
import warnings

import numpy as np
import psutil
import pytest
import tiny_models
import torch
import torch.distributed as dist
from stepping import program_for, random_batch, reader_of, reference_steps, train

import podtune
from podtune.device import Device
from popxl_torch.engine.backends.cuda.trial import KernelWarning

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
    pytest.mark.filterwarnings("error:A CUDA graph failed", "error:The system would pin"),
]
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
PROMPTS = ["A prompt that ends near a page", "b", "Capital of Peru:"]
FLAGS = {"device": "cuda", "min_new_tokens": 20, "max_new_tokens": 20}


def assert_scored_like_transformers(results, family, tolerance):
    reference = tiny_models.build(family)
    for result in results:
        prompt, new = list(result.prompt.encode()), result.token_ids
        logits = reference(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(len(new)), new]
        assert result.logprobs == pytest.approx(expected.tolist(), abs=tolerance)


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    return seen


@pytest.mark.parametrize(
    "family, options, tolerance",
    [
        ("gptj", {"precision": "float32"}, 1e-2),
        ("gpt_neo", {"precision": "float32", "tp": 2, "instances": 1}, 1e-2),
        ("gptj", {"precision": "float32", "num_beams": 2}, 1e-2),
        ("llama", {"precision": "float16"}, 0.1),
    ],
)
def test_decoding_replays_graphs(model_folder, replays, family, options, tolerance):
    pytest.importorskip("triton")
    with podtune.load(model_folder(family), **FLAGS, **options) as model:
        assert_scored_like_transformers(model.generate(PROMPTS), family, tolerance)
    assert len(replays) >= 15


def test_graphs_outlive_those_of_another_model(model_folder, replays):
    pytest.importorskip("triton")
    with podtune.load(model_folder("gptj"), **FLAGS, precision="float16") as kept:
        with podtune.load(model_folder("llama"), **FLAGS, precision="float16") as closed:
            for model in (closed, kept):
                model.generate(PROMPTS)
        del closed
        gc.collect()
        torch.cuda.empty_cache()
        # These may take the place of a freed workspace, which a stale graph would then write to.
        bystanders = [torch.ones(size << 18, device="cuda") for size in (32, 32, 8, 8, 1, 1)]
        replays.clear()
        assert_scored_like_transformers(kept.generate(PROMPTS), "gptj", 0.1)
    assert len(replays) >= 15
    assert all((t == 1).all() for t in bystanders)


def test_plain_kernels_replay_none(model_folder, replays):
    with podtune.load(model_folder("gptj"), **FLAGS, precision="float32", kernels="plain") as model:
        assert_scored_like_transformers(model.generate(PROMPTS), "gptj", 1e-3)
    assert not replays


def test_offloaded_decoding(model_folder):
    with podtune.load(model_folder("gptj"), **FLAGS, precision="float32", offload="host") as model:
        assert_scored_like_transformers(model.generate(PROMPTS), "gptj", 1e-2)


def test_offloaded_training_pins_large_and_small_buffers():
    model, device = tiny_models.build("gptj", hidden_size=128), Device("cuda", "float32", "host")
    with program_for(model, device, micro_batch_size=1, micro_batches_per_pass=2) as program:
        program.load(reader_of(model))
        results = [program.step(random_batch(n)[0], n, 1e-2)[:2] for n in (1, 2, 3)]
        storages = program._session._executable._resources.values()
        held = [t for s in storages if getattr(s, "_conveyor", None) for t in s._held.values()]
    assert min(t.nbytes for t in held) < 1 << 16 < max(t.nbytes for t in held)
    assert all(t.is_pinned() for t in held)
    np.testing.assert_allclose(results, reference_steps(model, 3)[0], rtol=1e-2)


@needs_two
def test_load_takes_a_gpu_for_each_shard(model_folder, capfd):
    before = len(psutil.Process().children())
    with podtune.load(model_folder("gptj"), **FLAGS, precision="float32", tp=2) as model:
        assert len(psutil.Process().children()) == before + 2
        assert_scored_like_transformers(model.generate(PROMPTS), "gptj", 1e-2)
    assert "failed its trial" not in capfd.readouterr().err


def train_on_one_gpu_of_two(rank, store):
    warnings.simplefilter("error", KernelWarning)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{store}", rank=rank, world_size=2)
    model = tiny_models.build("gptj")
    expected, _ = reference_steps(model, 2)
    for layout in ({"tp": 2}, {"tp": 1, "dp": 2}, {"tp": 2, "sequence_parallel": True}):
        for precision, tolerance in (("float32", 1e-2), ("float16", 5e-2)):
            results, _ = train(model, 2, device="cuda", precision=precision, **layout)
            np.testing.assert_allclose(results, expected, rtol=tolerance)
    dist.destroy_process_group()


@needs_two
def test_training_over_nccl(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_on_one_gpu_of_two, (tmp_path / "store",), nprocs=2)
