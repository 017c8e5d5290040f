import json
import shutil
from pathlib import Path

import pytest

from podtune.cli import main
from podtune.commands import plan as command
from podtune.planning.needs import Machine, Room, amount
from podtune.planning.report import as_text
from podtune.settings import PlanSettings, resolve

GIB = 2**30


@pytest.fixture(autouse=True)
def without_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.model_info", lambda *_, **__: pytest.fail("asked the Hub"))


@pytest.fixture
def plan(capsys):
    def run(*flags):
        assert main(["plan", *map(str, flags)]) == 0
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in flags else out

    return run


@pytest.mark.parametrize(
    "preset, job, tp, dp, batch",
    [
        ("pod4", "generate", 4, 1, 12),
        ("pod16", "finetune", 16, 1, 128),
        ("pod64", "finetune", 16, 4, 128),
    ],
)
def test_the_pod_presets_fit(preset, job, tp, dp, batch, plan):
    found = plan("--config", preset, "--json")
    assert (found["job"], found["parameters"], found["fits"]) == (job, 6_050_882_784, True)
    expected = {"device": "ipu_hw", "precision": "float16", "tp": tp, "dp": dp}
    expected.update(batch_size=batch, sequence_length=1024)
    if job == "finetune":
        expected.update(micro_batch_size=1, recompute=True, attention_serialisation=2)
        assert resolve(PlanSettings, preset).adam_epsilon == 1e-6
        assert found["replica"]["moments"] == pytest.approx(48.4e9 / (tp * dp), rel=0.01)
    assert expected.items() <= found["settings"].items()
    assert found["needs"]["ipu"]["bytes"] < found["needs"]["ipu"]["available"] == 900e6
    assert found["needs"]["remote"]["bytes"] > 12.1e9 / (tp * dp)
    assert (found["settings"]["ipus"], found["needs"]["remote"]["available"]) == (tp * dp, 16e9)
    assert resolve(PlanSettings, preset).half_partials


@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_half_precision_files_halve_the_weights_of_generation_on_a_cpu(key, plan, gptj_shape):
    config = json.loads(Path(gptj_shape).read_text())
    Path("half.json").write_text(json.dumps({**config, key: "float16"}))

    def weights(shape, job):
        flags = ["--device", "cpu", "--precision", "float32", "--offload", "none", "--json"]
        return plan("--model", "m", "--shape", shape, "--job", job, *flags)["replica"]["weights"]

    assert weights("half.json", "generate") == pytest.approx(2 * 6_050_882_784, rel=1e-3)
    assert weights("half.json", "evaluate") == weights(gptj_shape, "generate") == 4 * 6_050_882_784


def test_the_groups(plan):
    found = plan("--model", "tiny", "--tp", 2, "--dp", 3, "--json")
    assert found["tensor_parallel_groups"] == [[0, 1], [2, 3], [4, 5]]
    assert found["data_parallel_groups"] == [[0, 2, 4], [1, 3, 5]]
    text = plan("--config", "pod64")
    assert "tp 16 x dp 4: 64 replicas" in text
    assert "data-parallel groups [0 16 32 48] [1 17 33 49] ... [15 31 47 63]" in text


def test_a_phase_too_large_for_an_ipu(plan):
    job = ["--config", "pod16", "--remote_memory", 100]
    assert plan(*job, "--tp", 2).endswith("any one of these: --tp 8; --lora_rank 8.\n")
    fits = [plan(*job, "--tp", tp, "--json")["fits"] for tp in (4, 8)]
    assert fits == [False, True]


def test_the_flags_offered_can_be_pasted(plan, gptj_shape, monkeypatch):
    room = Room(24 * GIB, None, 100 * GIB, 100 * GIB, one_disk=True)
    monkeypatch.setattr(command, "this_machine", lambda *place: Machine(room, room))
    job = ["--model", "m", "--shape", gptj_shape, "--job", "generate", "--device", "cpu"]
    job += ["--precision", "float32", "--offload", "none", "--json"]
    found = plan(*job)
    assert found["changes"] == [
        "--offload auto",
        "--precision bfloat16",
        "--quantize int8",
        "--tp 2 on 2 such hosts",
    ]
    assert not found["fits"]
    assert all(plan(*job, *change.split())["fits"] for change in found["changes"][:2])


def test_gpus_that_are_elsewhere(plan, gptj_shape, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    job = ["--model", "m", "--shape", gptj_shape, "--device", "cuda", "--tp", 4, "--dp", 2]
    found = plan(*job, "--json")
    assert (found["fits"], found["settings"]["instances"]) == (None, 8)
    assert found["needs"]["gpu"]["parts"]["moments"] == 6_050_882_784
    assert "no cuda device" in plan(*job)


def test_a_config_is_all_that_a_folder_needs(plan, gptj_shape, tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(gptj_shape, tmp_path / "model" / "config.json")
    found = plan("--model", "model", "--offload", "disk", "--scratch_dir", "scratch", "--json")
    # Two checkpoints and a third being written take 12 bytes a parameter each, and the model 4.
    assert found["needs"]["disk"]["parts"]["checkpoints and model"] == 40 * 6_050_882_784
    assert found["needs"]["disk"]["parts"]["offloaded files"] > 16 * 6_050_882_784
    assert found["needs"]["host"]["bytes"] < 6 * GIB
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--model tiny --shape missing.json", "--shape missing.json is not a file"),
        ("--model tiny --shape list.json", "list.json must hold a JSON object"),
        ("--model .", "has no config.json"),
        ("--config pod16 --precision bfloat16", "IPUs have no bfloat16"),
        ("--config pod16 --offload disk", "--offload disk is for cpu and cuda"),
        ("--config pod16 --tp 17", "cannot be split 17 ways"),
        ("--config pod16 --sequence_length 4096", "at most 2048"),
        ("--model tiny --tp 2 --instances 3", "3 processes cannot share"),
    ],
)
def test_bad_input(flags, message, tmp_path, capsys):
    (tmp_path / "list.json").write_text("[]")
    assert main(["plan", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_another_model_does_not_take_a_presets_shape():
    assert resolve(PlanSettings, "pod16").shape
    assert resolve(PlanSettings, "pod16", model="other").shape is None


def test_a_plan_for_generation_has_its_default_batch():
    assert resolve(PlanSettings, model="m", job="generate").batch_size == 8


def planned(**flags):
    return command.run(resolve(PlanSettings, device="cpu", offload="none", **flags))


def test_lora_of_gptj_needs_little_more_than_its_weights(gptj_shape):
    flags = {"model": "gpt-j", "shape": gptj_shape, "precision": "bfloat16", "batch_size": 1}
    found = planned(**flags, lora_rank=8, lora_targets="q_proj,v_proj", sequence_length=64)
    assert found["trained_parameters"] == 28 * 2 * 2 * 8 * 4096
    assert 11.2 < found["needs"]["host"]["bytes"] / 2**30 < 15
    assert "LoRA of rank 8 trains 3,670,016 more" in as_text(found)
    disk = found["needs"]["output"]["bytes"]
    assert disk == pytest.approx(4 * found["parameters"], rel=0.01)


def test_beams_come_from_the_model_unless_given(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "num_beams": 4}))
    plans = [planned(model=tmp_path, job="generate", **flags) for flags in ({}, {"num_beams": 1})]
    assert plans[0]["replica"]["key-value cache"] == 4 * plans[1]["replica"]["key-value cache"]
    assert "with 4 beams each" in as_text(plans[0])


@pytest.mark.parametrize("job", ["finetune", "evaluate", "generate"])
def test_each_job_of_an_encoder_decoder(job):
    found = planned(model="tiny-seq2seq", job=job, tp=2, quantize="int8")
    assert (found["job"], found["parameters"], found["fits"]) == (job, 201_090, True)
    assert ("quantize int8" in as_text(found)) == (job != "finetune")


def test_a_preset_is_planned_under_its_models_name(plan):
    assert plan("--config", "pod16").startswith("Model   EleutherAI/gpt-j-6b, as in gpt-j-6b.json:")


def test_a_dry_run_shows_the_memory_of_the_plan(plan, capsys):
    flags = ["--config", "tiny", "--batch_size", "64"]
    needed = amount(plan(*flags, "--json")["needs"]["host"]["bytes"])
    assert main(["finetune", *flags, "--dry_run"]) == 0
    assert f"about {needed} of memory on each host, with " in capsys.readouterr().out
