"""The variables of torchrun, srun and mpirun, and the GPU that each process takes.

Slurm's are as its manuals and `env_array_for_step` give them. GPUs are stand-ins.
"""

import os
import pty
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from cluster_jobs import ROOT, STAND_IN, free_port, listening

from podtune import device
from podtune.distributed import cluster, rendezvous
from podtune.errors import InputError
from podtune.place import Layout, Place, find_place

SBATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_GTIDS=0"
SRUN = f"{SBATCH} SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=4 SLURM_LOCALID=1 SLURM_GTIDS=3,4"
OPEN_MPI = " ".join(
    f"OMPI_COMM_WORLD_{each}" for each in ("RANK=2", "SIZE=6", "LOCAL_RANK=0", "LOCAL_SIZE=2")
)
MPICH = "PMI_RANK=3 PMI_SIZE=6 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=3"


def variables(words):
    return dict(word.split("=") for word in words.split())


@pytest.fixture
def export(monkeypatch):
    """Sets variables for one test, which also loses any that the code sets."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return lambda words: os.environ.update(variables(words))


@pytest.mark.parametrize(
    "words, place",
    [
        (SBATCH, Place()),
        (f"{SBATCH} SLURM_STEP_NUM_TASKS=1", Place()),
        (SRUN, Place("srun", 4, 5, 1, 2)),
        (f"{SRUN} PMI_RANK=4 PMI_SIZE=5", Place("srun", 4, 5, 1, 2)),
        (f"{SRUN} {OPEN_MPI}", Place("mpirun", 2, 6, 0, 2)),
        (f"{SRUN} {MPICH}", Place("mpirun", 3, 6, 0, 3)),
        (f"{SRUN} RANK=1 WORLD_SIZE=2", Place("torchrun", 1, 2)),
        (f"{SRUN} RANK=0 WORLD_SIZE=1", Place()),
        ("RANK= WORLD_SIZE=", Place()),
    ],
)
def test_the_innermost_launcher_gives_the_place(export, words, place):
    export(words)
    assert find_place() == place


@pytest.mark.parametrize("has_terminal, processes", [(True, "1"), (False, "5")])
def test_a_command_typed_in_the_shell_of_srun_is_alone(has_terminal, processes):
    program = "import runpy; print(runpy.run_path('podtune/place.py')['find_place']().processes)"
    ends = pty.openpty()
    done = subprocess.run(
        ["setsid", "--wait", *["--ctty"] * has_terminal, sys.executable, "-c", program],
        env={**os.environ, **variables(f"{SRUN} SLURM_PTY_PORT=1")},
        cwd=ROOT,
        stdin=ends[1],
        capture_output=True,
        text=True,
    )
    for end in ends:
        os.close(end)
    assert done.stdout.strip() == processes, done.stderr


@pytest.mark.parametrize(
    "words, host",
    [
        ("SLURM_STEP_NODELIST=gpu[03-05,08],big1", "gpu03"),
        ("SLURM_STEP_NODELIST=big1,gpu[3,5]", "big1"),
        ("SLURM_STEP_NODELIST=rack[1-2]n[07,09]-ib", "rack1n07-ib"),
        ("SLURM_STEP_NODELIST=a,b MASTER_ADDR=fast-a", "fast-a"),
    ],
)
def test_the_first_host_of_a_step(export, words, host):
    export(f"{SRUN} {words}")
    assert rendezvous._first_host(find_place()) == host


def test_mpirun_on_several_hosts_must_be_told_the_first(export):
    export(OPEN_MPI)
    with pytest.raises(InputError, match=r"^mpirun started 6 processes.*MASTER_ADDR"):
        cluster.join(Layout(tp=6))


def test_a_port_that_is_taken_is_named(export):
    with socket.create_server(("127.0.0.1", 0)) as server:
        export(f"MASTER_PORT={server.getsockname()[1]}")
        with pytest.raises(InputError, match=r"already in use\. Set MASTER_PORT"):
            rendezvous.open_store(Place("srun", 0, 2, 0, 2))


@pytest.mark.slow
def test_the_tasks_of_srun_on_one_host_meet_on_loopback(start):
    step = f"{SBATCH} SLURM_STEP_ID={free_port()} SLURM_STEP_NUM_TASKS=2 SLURM_GTIDS=0,1"
    tasks = [variables(f"{step} SLURM_PROCID={rank} SLURM_LOCALID={rank}") for rank in range(2)]
    jobs = [start(*STAND_IN, "sleeping", "--tp", 2, env=task) for task in tasks]
    pids = [job.pid for job in jobs]
    assert jobs[0].announced_workers() == pids
    assert listening(pids) == {"0100007F"}


def test_a_restart_reads_nothing_that_an_earlier_attempt_stored():
    store = torch.distributed.HashStore()

    def attempt(rank):
        own = rendezvous._for_this_attempt(store, Place("torchrun", rank, 3))
        return own.add("arrivals", 1)

    for ranks in ([0, 1, 2], [2, 1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(3) as threads:
            assert sorted(threads.map(attempt, ranks)) == [1, 2, 3]
        store.add("podtune-attempts/tickets", 1)  # by a process that died as it waited


@pytest.mark.parametrize("visible, expected", [(4, "cuda:1"), (1, "cuda:0")])
def test_a_task_takes_its_own_gpu_or_the_one_that_it_sees(export, monkeypatch, visible, expected):
    export("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr("popxl_torch.fast.Device", lambda place, *_: place)
    assert device.Device("cuda", "float32")._target() == expected


@pytest.mark.parametrize(
    "uuids, words, is_shared",
    [
        ("ab", "", False),
        ("aa", "SLURM_LOCALID={}", True),
        (None, "", True),
        (None, "CUDA_VISIBLE_DEVICES={}", False),
        (None, "CUDA_VISIBLE_DEVICES=0 SLURM_LOCALID={}", False),
    ],
)
def test_tasks_that_see_one_gpu_each_must_not_share_it(
    export, monkeypatch, uuids, words, is_shared
):
    told = []
    both = SimpleNamespace(gather=lambda value: told.append(value) or told, on_all=lambda f: f())
    monkeypatch.setattr(cluster, "_joined", both)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)

    def join(rank):
        export(f"RANK={rank} LOCAL_RANK={rank} WORLD_SIZE=2 LOCAL_WORLD_SIZE=2")
        export(words.format(rank))
        gpus = [SimpleNamespace(uuid=uuids[rank]) if uuids else SimpleNamespace()]
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
        cluster.join(Layout(tp=2))

    join(0)
    if is_shared:
        with pytest.raises(InputError, match="this host has 1 for 2"):
            join(1)
    else:
        join(1)


def test_the_sdk_needs_poprun(export, monkeypatch):
    export(SRUN)
    monkeypatch.setattr(device, "has_sdk", lambda: True)
    assert "srun. Use poprun" in device.sdk_refusal(device.Device("ipu_hw", "float16"), "none", 4)
