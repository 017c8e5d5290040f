"""A process keeps to its container's quota, and its waiting threads give way."""

import os
import platform
import subprocess
import sys

import pytest
import torch

import podtune
from podtune import cgroups, threads


def quota_1(path, quota):
    folder = f"sys/fs/cgroup/cpu/{path}"
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    "membership, files, expected",
    [
        ("", {}, []),
        ("0::/job", {"sys/fs/cgroup/job/cpu.max": "max 100000"}, []),
        ("0::/job", {"sys/fs/cgroup/job/cpu.max": "250000 100000"}, [3]),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "10000 50000"}, [1]),
        ("4:cpu,cpuacct:/job", quota_1("job", -1), []),
        ("4:cpu,cpuacct:/docker/abc", quota_1("", 400000), [4]),  # mounted at its own group
        ("4:cpuset:/job", quota_1("job", 400000), []),
    ],
)
def test_quotas_of_both_versions(membership, files, expected, tmp_path):
    for name, content in {"proc/self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n" * bool(content))
    assert list(cgroups.core_limits(tmp_path)) == expected


@pytest.mark.parametrize("quotas, processes, share", [([], 4, 16), ([8, 6], 2, 3), ([1], 2, 1)])
def test_processes_share_the_lowest_quota(quotas, processes, share, monkeypatch):
    monkeypatch.setattr(threads, "core_limits", lambda: quotas)
    assert threads.share_of_cores(64, processes) == share


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("is_chosen", [False, True])
def test_a_job_keeps_to_the_quota_unless_the_user_chose(is_chosen, monkeypatch):
    monkeypatch.setattr(threads, "core_limits", lambda: [1])
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    if not is_chosen:
        monkeypatch.delenv("OMP_NUM_THREADS")
    podtune.load("tiny", device="cpu").close()
    assert torch.get_num_threads() == (2 if is_chosen else 1)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Elsewhere the count is left alone.")
@pytest.mark.parametrize(
    "given, spins", [({}, 3000), ({"OMP_WAIT_POLICY": "passive"}, 0), ({"GOMP_SPINCOUNT": "7"}, 7)]
)
def test_openmp_takes_our_spin_count_or_the_users(given, spins):
    rest = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", "import podtune, torch"]
    environment = {**rest, **given, "OMP_DISPLAY_ENV": "verbose"}
    printed = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert f"GOMP_SPINCOUNT = '{spins}'" in printed.stderr
