"""Plans for Llama 3.1's shapes, for huge vocabularies and for long rows."""

import json
from pathlib import Path

import pytest

from podtune.commands import plan as command
from podtune.device import Device
from podtune.planning.choose import changes_that_fit, choose
from podtune.planning.needs import Machine, Room
from podtune.planning.report import as_text
from podtune.planning.workload import Shape, Workload
from podtune.settings import PlanSettings, resolve
from popxl_torch.engine.backends.cuda.cache import WIDEST_HEAD

SHAPES = Path(__file__).resolve().parents[3] / "config"
GIB = 2**30
JOBS = [{}, {"lora_rank": 8}, {"job": "evaluate"}, {"job": "generate"}]


@pytest.fixture(autouse=True)
def without_gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


def planned(size, **flags):
    shape = str(SHAPES / f"llama-3.1-{size}.json")
    return command.run(resolve(PlanSettings, **{"model": "llama", "shape": shape, **flags}))


def gpu_job(size, job="finetune", lora_rank=0, **sizes):
    hf_config = json.loads((SHAPES / f"llama-3.1-{size}.json").read_text())
    shape = Shape(Device("cuda", "bfloat16").model_config(hf_config, tp=1))
    shape = shape.with_lora(lora_rank) if lora_rank else shape
    sizes = {"batch_size": 8, "sequence_length": 1024, "offload": "none", **sizes}
    return Workload(shape, job, "cuda", "bfloat16", 1, 1, **sizes)


def host_with_gpus(count, gib):
    room = Room(1024 * GIB, gib * GIB)
    return Machine(room, room, count)


@pytest.mark.parametrize(
    "size, parameters, blocks, width, units",
    [("8b", 8_030_261_248, 32, 4096, 14336), ("70b", 70_553_706_496, 80, 8192, 28672)],
)
def test_the_parameters_of_a_llama(size, parameters, blocks, width, units):
    found = planned(size, device="cuda", lora_rank=8, tp=16)
    assert found["parameters"] == parameters
    linears = [width + outputs for outputs in (width, width, 1024, 1024, units, units, units)]
    assert found["trained_parameters"] == 8 * blocks * sum(linears)


@pytest.mark.parametrize("device, context", [("cuda", 16384), ("ipu_hw", 4096)])
@pytest.mark.parametrize("tp, key_heads", [(1, 8), (4, 2), (32, 1)])
def test_the_cache_holds_one_long_request_and_usual_ones(device, context, tp, key_heads):
    found = planned("70b", job="generate", device=device, tp=tp, batch_size=8)
    position = 80 * 2 * key_heads * 128 * 2
    assert found["replica"]["key-value cache"] == (context + 7 * 2048 + 16) * position
    assert f"max_context {context}" in as_text(found)


@pytest.mark.parametrize(
    "flags, length, context",
    [
        ({"sequence_length": 50_000}, 50_000, 50_000),
        ({"sequence_length": 50_000, "max_context": 1000}, 1000, 1000),
        ({"max_context": 131_072}, 640, 131_072),
    ],
)
def test_no_sequence_is_longer_than_the_context(flags, length, context):
    settings = planned("8b", job="generate", device="cuda", **flags)["settings"]
    assert (settings["sequence_length"], settings["max_context"]) == (length, context)


def test_a_lower_context_is_advised_where_it_helps():
    gpu = host_with_gpus(1, 24)
    job = gpu_job("8b", "generate", max_context=131_072)
    assert {"max_context": 16384} in changes_that_fit(job, gpu)
    filled = job.changed({"sequence_length": 131_072})
    assert not any("max_context" in change for change in changes_that_fit(filled, gpu))
    on_pod = planned("8b", job="generate", device="ipu_hw", tp=4, ipus=4, max_context=131_072)
    assert on_pod["changes"][0] == "--max_context 16384"


def test_without_a_gpu_the_plan_says_how_large_one_must_be():
    found = planned("8b", job="evaluate", device="cuda")
    assert "GPUs that each have 18.3 GiB free" in as_text(found)
    assert found["needs"]["gpu"]["bytes"] == pytest.approx(0.9 * 18.3 * GIB, rel=0.01)


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.parametrize("size, gpus, gib", [("8b", 2, 16), ("70b", 1, 80), ("70b", 8, 16)])
def test_advice_for_gpus_fits(size, gpus, gib, job):
    work, machine = gpu_job(size, **job), host_with_gpus(gpus, gib)
    changes = changes_that_fit(work, machine)
    assert changes and choose(work, machine).warnings
    for after in map(work.changed, changes):
        assert choose(after, machine).warnings == []
        assert after.instances <= gpus and after.replicas == after.instances * after.hosts
        if after.offload == "none":
            weights = work.shape.parameters * (after.weight_bits or 16) / 8
            assert weights / after.tp < gib * GIB


def test_further_hosts_use_all_their_gpus():
    changes = changes_that_fit(gpu_job("70b"), host_with_gpus(8, 80))
    assert {"tp": 32, "instances": 8, "hosts": 4} in changes


@pytest.mark.parametrize("job", JOBS, ids=str)
@pytest.mark.parametrize("size, ipus", [("8b", 16), ("70b", 64), ("70b", None)])
def test_advice_for_pods_fits(size, ipus, job):
    flags = {"device": "ipu_hw", "ipus": ipus, "remote_memory": 32, **job}
    found = planned(size, **flags)
    assert not found["fits"] and found["changes"][0].startswith("--tp ")
    for words in (change.replace("--", "").split() for change in found["changes"]):
        after = planned(size, **{**flags, **dict(zip(words[::2], words[1::2]))})
        tp = after["settings"]["tp"]
        assert after["fits"] and tp <= (ipus or 64) and 2 * found["parameters"] / tp < 32e9


def test_without_a_size_of_pod_more_ipus_come_before_a_smaller_job():
    assert planned("8b", device="ipu_hw")["advice"] == "It would fit with --tp 16."


@pytest.mark.parametrize("job", ["finetune", "evaluate"])
def test_long_rows_never_hold_all_their_logits(job, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text", "vocab_size": 262144}')
    flags = {"model": tmp_path, "job": job, "device": "cpu", "precision": "float32"}
    flags.update(sequence_length=8192, batch_size=1, offload="none", recompute=False, lora_rank=8)
    working = command.run(resolve(PlanSettings, **flags))["replica"]["working"]
    # The gated feed-forward's four tensors are 1.1 GiB. The logits would be 8 GiB.
    assert 4 * 8192 * 9216 * 4 < working < 2 * GIB


def test_only_plain_kernels_make_a_gpu_hold_a_mask_for_every_pair_of_tokens():
    flags = {"job": "evaluate", "device": "cuda", "batch_size": 1, "sequence_length": 65536}
    auto, plain = (planned("8b", **flags, kernels=k)["replica"] for k in ("auto", "plain"))
    assert auto["working"] < 8 * 65536**2 < plain["working"]


@pytest.mark.parametrize("features", [WIDEST_HEAD, WIDEST_HEAD + 2])
def test_a_gpu_holds_the_scores_only_of_heads_too_wide_for_its_kernel(features, tmp_path):
    sizes = {"n_embd": 4 * features, "n_head": 4, "n_layer": 1, "n_positions": 65536}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gptj", **sizes}))
    flags = {"model": tmp_path, "device": "cuda", "sequence_length": 65536, "batch_size": 1}
    working = command.run(resolve(PlanSettings, **flags, dropout=0.1))["replica"]["working"]
    assert working > 4 * 4 * 65536**2 if features > WIDEST_HEAD else working < 65536**2


def test_a_step_holds_the_logits_of_every_slot():
    few, many = (planned("8b", job="generate", device="cuda", batch_size=n) for n in (1, 101))
    assert many["replica"]["working"] - few["replica"]["working"] > 100 * 128_256 * 4


@pytest.mark.parametrize("precision, item", [("float32", 2 + 4), ("bfloat16", 2)])
def test_loading_a_huge_tied_head_takes_room_beside_the_weights(precision, item, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma3_text", "vocab_size": 262144}')
    flags = {"job": "generate", "device": "cpu", "precision": precision, "offload": "none"}
    found = command.run(resolve(PlanSettings, model=tmp_path, batch_size=1, **flags))
    parts = found["needs"]["host"]["parts"]
    assert parts["working"] + parts["key-value cache"] == item * 262144 * 2304
