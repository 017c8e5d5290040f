from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from podtune.device import Device
from podtune.job import workload_of
from podtune.planning.choose import changes_that_fit, choose
from podtune.planning.needs import UNKNOWN_MACHINE, Machine, Room
from podtune.settings import FinetuneSettings, GenerateSettings

GIB = 2**30


def machine(host, gpu=None, scratch=1000, free=1.0, gpus=0):
    """Sizes are in GiB, and `free` is the share of memory that nothing else has taken."""
    total = Room(host * GIB, gpu and gpu * GIB)
    left = Room(host * GIB * free, gpu and gpu * GIB * free, scratch * GIB)
    return Machine(left, total, gpus)


@pytest.mark.parametrize(
    "length, batch, dp, asked, rows",
    [(128, 64, 1, None, 8), (2048, 64, 1, None, 1), (128, 6, 4, None, 2), (128, 8, 2, 16, 4)],
)
def test_the_micro_batch(length, batch, dp, asked, rows, gptj_job):
    job = gptj_job(sequence_length=length, batch_size=batch, dp=dp, micro_batch_size=asked)
    assert choose(job, machine(1000)).micro_batch_size == rows


# GPT-J's state is 90 GiB in float32, and a micro-batch's activations are 6 GiB.
@pytest.mark.parametrize(
    "device, room, offload, recompute, per_pass",
    [
        ("cpu", machine(128), "none", False, 1),
        ("cpu", machine(106), "none", True, 1),
        ("cpu", machine(24), "disk", False, 4),
        ("cpu", machine(24, scratch=95), "disk", True, 4),
        ("cuda", machine(256, gpu=140), "none", False, 1),
        ("cuda", machine(256, gpu=80), "host", False, 4),
        ("cuda", machine(32, gpu=80), "disk", False, 4),
    ],
)
def test_the_fastest_way_that_fits(device, room, offload, recompute, per_pass, gptj_job):
    chosen = choose(gptj_job(device=device), room)
    assert (chosen.offload, chosen.recompute) == (offload, recompute)
    assert chosen.micro_batches_per_pass == per_pass
    assert chosen.warnings == []
    said = " ".join(chosen.notes)
    assert (f"--offload {offload}" in said) == (offload != "none")
    assert ("--recompute true" in said) == recompute


def test_what_the_user_chose_stands(gptj_job):
    job = gptj_job(offload="none", recompute=False, micro_batches_per_pass=2)
    *chosen, notes, (warning,), _ = choose(job, machine(24))
    assert chosen == ["none", False, 2, 2] and notes == []
    assert "memory on each host, which is more than the 24.0 GiB available" in warning
    assert "--offload auto" in warning


def test_a_pass_is_never_padded(gptj_job):
    job = gptj_job(device="ipu_hw", precision="float16", tp=16, batch_size=2 * 66)
    assert choose(job, UNKNOWN_MACHINE).micro_batches_per_pass == 22


@pytest.mark.parametrize("host, gpu", [(128, None), (24, None), (128, 140), (128, 80)])
def test_dropout_masks_do_not_depend_on_free_memory(host, gpu, gptj_job):
    job = gptj_job(device="cuda" if gpu else "cpu")
    made = [choose(job, machine(host, gpu, free=share)) for share in (1, 0.5, 0.01)]
    assert len({(each.micro_batch_size, each.micro_batches_per_pass) for each in made}) == 1
    assert len({(each.offload, each.recompute, bool(each.warnings)) for each in made}) > 1


@given(
    command=st.sampled_from(["finetune", "generate"]),
    device=st.sampled_from(["cpu", "cuda"]),
    offload=st.sampled_from(["auto", "none"]),
    recompute=st.sampled_from([None, False]),
    host=st.sampled_from([1, 4, 16, 100]),
    scratch=st.sampled_from([1, 20, 500]),
)
def test_every_change_offered_fits(command, device, offload, recompute, host, scratch, gptj_job):
    job = gptj_job(command=command, device=device, offload=offload, recompute=recompute)
    room = machine(host, 24, scratch, gpus=8) if device == "cuda" else machine(host, None, scratch)
    for change in changes_that_fit(job, room):
        assert choose(replace(job, **change), room).warnings == []


def test_changes_are_combined_when_none_suffices_alone(gptj_job):
    job = gptj_job(command="generate", offload="none", batch_size=1024)
    assert changes_that_fit(replace(job, tp=16), machine(16, scratch=1)) == [
        {"batch_size": 1, "precision": "bfloat16"}
    ]


def test_a_hopeless_job_is_told_so(gptj_job):
    (warning,) = choose(gptj_job(), machine(1, scratch=1)).warnings
    assert "No change of settings makes it fit" in warning


def test_the_commands_settings_reach_the_plan(gptj_job):
    config, cpu = gptj_job().shape.config, Device("cpu", "float32")
    tuning = FinetuneSettings(model="m", data="d", output="o", batch_size=12, dp=2)
    workload = workload_of("finetune", tuning, config, cpu, sequence_length=512)
    assert choose(workload, machine(20))[:4] == ("disk", False, 2, 3)
    for precision, offload in [("float32", "disk"), ("bfloat16", "none")]:
        settings, device = GenerateSettings(model="m", batch_size=2), Device("cpu", precision)
        workload = workload_of("generate", settings, config, device, sequence_length=640)
        assert choose(workload, machine(20)).offload == offload
