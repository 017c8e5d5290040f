"""Verdicts and advice stay within the pod."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from podtune.commands.plan import run as plan
from podtune.device import Device
from podtune.job import workload_of
from podtune.planning.choose import choose
from podtune.planning.needs import UNKNOWN_MACHINE
from podtune.planning.report import as_text
from podtune.settings import (
    EvaluateSettings,
    FinetuneSettings,
    GenerateSettings,
    PlanSettings,
    resolve,
)


def planned(preset, **flags):
    return plan(resolve(PlanSettings, preset, **flags))


def flags_of(change):
    words = change.replace("--", "").split()
    return dict(zip(words[::2], words[1::2]))


def test_advice_changes_tp_and_dp_together_to_stay_in_the_pod():
    found = planned("pod16", tp=3, dp=5)
    assert (found["fits"], found["changes"]) == (False, ["--tp 4 --dp 4"])


def test_a_job_cannot_take_more_ipus_than_the_pod_has():
    found = planned("pod16", dp=8)
    assert found["fits"] is False
    assert as_text(found).splitlines()[-2:] == [
        "This job cannot run: --tp 16 x --dp 8 takes 128 IPUs, and the pod has only 16.",
        "It would fit with --dp 1.",
    ]


def test_remote_memory_can_run_out():
    flags = {"batch_size": 4096, "micro_batches_per_pass": 4096}
    found = planned("pod16", **flags)
    assert found["fits"] is False
    assert found["shortages"] == [
        "This job needs about 66.9 GiB of remote memory for each IPU, "
        "which is more than the 14.9 GiB available."
    ]
    assert found["changes"][0] == "--micro_batches_per_pass 512"
    assert all(planned("pod16", **flags, remote_memory=gb)["fits"] for gb in (80, 1e308, None))


def test_the_default_pass_stays_within_remote_memory():
    flags = {"recompute": False, "micro_batches_per_pass": None}
    plans = [planned("pod16", **flags, remote_memory=gb) for gb in (None, 16)]
    assert [each["settings"]["micro_batches_per_pass"] for each in plans] == [32, 16]


def test_the_memory_of_a_chip_is_a_setting():
    found = planned("pod4", ipu_memory=500)
    assert (found["fits"], found["needs"]["ipu"]["available"]) == (False, 500e6)


@pytest.mark.parametrize("ipus", [64, None])
def test_the_count_of_ipus_must_be_a_power_of_two(ipus):
    found = planned("pod64", dp=3, ipus=ipus)
    assert found["shortages"] == [
        "This job cannot run: --tp 16 x --dp 3 takes 48 IPUs, and the SDK needs a power of two "
        "in each process."
    ]
    assert (found["fits"], found["changes"]) == (False, ["--dp 4"])
    assert planned("pod64", dp=3, ipus=ipus, instances=3)["fits"]


def test_int4_needs_float16():
    found = planned("pod4", quantize="int4", precision="float32")
    (reason,) = found["shortages"]
    assert "--quantize int4 needs float16" in reason
    assert (found["fits"], found["changes"]) == (False, ["--precision float16"])


def test_more_ipus_are_the_last_resort():
    found = planned("pod16", ipus=8, from_scratch=True)
    assert found["changes"] == ["--tp 8 --micro_batches_per_pass 64"]
    assert planned("pod4", job="finetune")["advice"] == "It would fit with --lora_rank 8."
    assert planned("pod4", job="finetune", from_scratch=True)["advice"] == (
        "It needs more IPUs. As a last resort, it would fit on a larger pod with --ipus 8 --tp 8."
    )


@pytest.mark.parametrize("device", ["cpu", "ipu_model"])
def test_other_devices_ignore_the_pod(device):
    flags = {"model": "tiny", "sequence_length": 32, "device": device, "precision": "float32"}
    flags.update(tp=2, dp=3, quantize="int4", ipu_memory=0.001, remote_memory=1e-6)
    found = planned("pod4", **flags)
    assert found["fits"] and "IPU" not in as_text(found)


def test_the_commands_warn_within_the_pod(gptj_job):
    config, device = gptj_job().shape.config, Device("ipu_hw", "float16")

    def warnings(command, settings, **sizes):
        workload = workload_of(command, settings, config, device, sequence_length=1024, **sizes)
        return choose(workload, UNKNOWN_MACHINE).warnings

    for command, settings, sizes in [
        ("finetune", resolve(FinetuneSettings, "pod16", data="d", output="o"), {}),
        ("evaluate", resolve(EvaluateSettings, "pod16", data="d"), {}),
        ("generate", resolve(GenerateSettings, "pod16"), {"batch_size": 8}),
    ]:
        assert warnings(command, settings, **sizes) == []
        (warning,) = warnings(command, replace(settings, dp=8), **sizes)
        assert "the pod has only 16. It would fit with --dp 1." in warning


def test_any_advice_fits_its_pod():
    pick, seen = random.Random(0).choice, Counter()
    for _ in range(60):
        tp, dp = pick([1, 2, 3, 4, 6, 8, 12, 16]), pick([1, 2, 3, 4, 5, 8])
        flags = {
            "job": pick(["finetune", "evaluate", "generate"]),
            "tp": tp,
            "dp": dp,
            "instances": pick([1, dp]),
            "ipus": pick([2, 4, 12, 16, 64]),
            "ipu_memory": pick([400, 900]),
            "remote_memory": pick([2, 16, None]),
            "precision": pick(["float16", "float32"]),
            "quantize": pick(["none", "int4"]),
            "lora_rank": pick([0, 8]),
            "recompute": pick([True, False, None]),
            "micro_batches_per_pass": pick([128, None]),
        }
        found = planned("pod16", **flags)
        for change in map(flags_of, found["changes"]):
            after = planned("pod16", **{**flags, **change})
            settings, chip, remote = after["settings"], *map(after["needs"].get, ("ipu", "remote"))
            replicas = settings["tp"] * settings["dp"]
            assert after["fits"], (flags, change)
            assert replicas <= int(change.get("ipus", flags["ipus"]))
            assert bin(replicas).count("1") == 1
            assert (settings.get("quantize"), settings["precision"]) != ("int4", "float32")
            assert chip["bytes"] < flags["ipu_memory"] * 1e6
            assert remote["bytes"] < (flags["remote_memory"] or float("inf")) * 1e9
            assert ("ipus" in change) == ("last resort" in found["advice"])
            seen.update(change.keys())
    assert {"tp", "dp", "instances", "ipus", "precision"} <= set(seen)
