import json
import os
import signal

import pytest
import torch
from cluster_jobs import STAND_IN, is_running, listening, wait_until

import podtune
from podtune.cli import main
from podtune.distributed import launcher
from podtune.settings import ModelSettings

TWO = ["--tp", 2, "--instances", 2]
LOOPBACK = "0100007F"


@pytest.mark.parametrize(
    ("gpus", "flags", "instances"),
    [
        (0, {"tp": 4}, 1),
        (0, {"tp": 4, "instances": 2}, 2),
        (8, {"tp": 2, "dp": 2}, 4),
        (3, {"tp": 2, "dp": 2}, 2),
        (4, {"tp": 5}, 1),
        (4, {"tp": 4, "device": "cpu"}, 1),
        (4, {"tp": 4, "instances": 1}, 1),
        (1, {"tp": 4, "instances": 4, "device": "cpu"}, 4),
    ],
)
def test_how_many_processes_start(monkeypatch, gpus, flags, instances):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    layout = ModelSettings(model="tiny", **flags).layout
    assert launcher.count_instances(layout) == instances
    assert launcher.needs_launch(layout) == (instances > 1)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "1")  # as many container platforms set them
    assert launcher.needs_launch(layout) == (instances > 1)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert not launcher.needs_launch(layout)


@pytest.mark.parametrize(
    ("gpus", "flags", "message"),
    [
        (0, "--tp 3 --instances 2", "Make tp x dp a multiple of 2"),
        (0, "--instances 2", "--tp 1 and --dp 1"),
        (2, "--tp 4 --instances 4", "this host has 2 for 4"),
    ],
)
def test_impossible_counts_are_refused(monkeypatch, capsys, gpus, flags, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert main(["generate", "--model", "tiny", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_load_refuses_them_too():
    with pytest.raises(podtune.InputError, match="multiple of 2"):
        podtune.load("tiny", tp=3, instances=2)


def test_workers_cooperate_and_bad_input_gets_one_message(start, tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('The working folder was searched.')")
    threads = {"OMP_NUM_THREADS": None, "MKL_NUM_THREADS": None}
    status, out, err = start(*STAND_IN, "operations", *TWO, env=threads).finish("typed\n")
    assert (status, err) == (2, "Error: Bad [red]input.\n")
    for index, seen in enumerate(json.loads(out)):
        *place, threads = seen.pop("place")
        assert place == [index, 2, 2, index == 0]
        assert threads <= max(1, os.cpu_count() // 2)
        assert seen == {
            "idempotent": True,
            "gathered": [{"é\udcff": ""}, {"é\udcff": "xxx"}],
            "input": "typed\n",
            "own": index,
            "shared": [
                [[[0, 3], [1, 4], [2, 5]], "torch.bfloat16"],
                [7, "torch.int64"],
                [[], "torch.float32"],
            ],
            "errors": [
                "OSError: [Errno 28] Full",
                "InputError: Process 1: Bad.",
                "RunError: Broke.",
                "InputError: The processes differ in --seed (0 on process 0, 1 on process 1). "
                "Give every host the same flags, model and data.",
                None,
            ],
        }
    assert not list(tmp_path.glob("podtune-*"))


@pytest.mark.slow
def test_two_jobs_share_loopback_and_end_with_their_launchers(start, tmp_path):
    killed, interrupted = jobs = [start(*STAND_IN, "sleeping", *TWO) for _ in range(2)]
    workers = [pid for job in jobs for pid in job.announced_workers()]
    assert listening([killed.pid, interrupted.pid, *workers]) == {LOOPBACK}
    os.kill(killed.pid, signal.SIGKILL)
    os.kill(interrupted.pid, signal.SIGINT)
    assert killed.finish(timeout=60) == (-signal.SIGKILL, "", "")
    assert interrupted.finish(timeout=60) == (130, "", "Interrupted.\n")
    wait_until(lambda: not any(map(is_running, workers)), 60)
    assert not list(tmp_path.glob("podtune-*"))


@pytest.mark.slow
def test_a_dead_worker_ends_even_a_job_that_is_not_waiting_for_it(start):
    job = start(*STAND_IN, "sleeping", *TWO)
    workers = job.announced_workers()
    os.kill(workers[0], signal.SIGKILL)
    status, _, err = job.finish(timeout=60)
    assert (status, err.count("\n")) == (1, 1)
    assert err.startswith(f"Error: Process 0 (pid {workers[0]}) was killed by SIGKILL")
    assert not any(map(is_running, workers))


@pytest.mark.slow
def test_a_signal_reaches_each_worker_once_and_the_save_finishes(start, tmp_path):
    job = start(*STAND_IN, "saving", *TWO, "--prompt", "saved")
    workers = job.announced_workers()
    os.killpg(job.pid, signal.SIGTERM)
    assert job.read_line() == "saving\n"
    for pid in workers:  # A batch scheduler signals every process of a job.
        os.kill(pid, signal.SIGTERM)
    (tmp_path / "saved").touch()
    assert job.finish() == (143, "[[15], [15]]\n", "Interrupted.\n")


@pytest.mark.slow
def test_a_second_signal_ends_the_save(start):
    job = start(*STAND_IN, "saving", *TWO, "--prompt", "never")
    workers = job.announced_workers()
    os.kill(job.pid, signal.SIGTERM)
    assert job.read_line() == "saving\n"
    os.kill(job.pid, signal.SIGTERM)
    assert job.finish(timeout=60) == (143, "", "Interrupted.\n")
    assert not any(map(is_running, workers))


@pytest.mark.slow
def test_hangups_save_even_with_nobody_to_read_standard_error(start, tmp_path):
    job = start(*STAND_IN, "saving", *TWO, "--prompt", "saved")
    job.announced_workers()
    job.process.stderr.close()
    os.killpg(job.pid, signal.SIGHUP)
    assert job.read_line() == "saving\n"
    os.killpg(job.pid, signal.SIGHUP)  # One comes from the shell, and one from the kernel.
    (tmp_path / "saved").touch()
    assert job.read_line() == "[[1], [1]]\n"
    assert job.process.wait(60) == 129


@pytest.mark.slow
def test_under_nohup_a_hangup_changes_nothing(start, tmp_path):
    (tmp_path / "saved").touch()
    job = start("nohup", *STAND_IN, "saving", *TWO, "--prompt", "saved")
    job.announced_workers()
    os.killpg(job.pid, signal.SIGHUP)
    os.killpg(job.pid, signal.SIGTERM)
    assert job.finish() == (143, "saving\n[[15], [15]]\n", "Interrupted.\n")


@pytest.mark.slow
def test_a_signal_while_the_workers_start_is_quiet(start):
    job = start(*STAND_IN, "sleeping", *TWO)
    wait_until(job.children)
    os.killpg(job.pid, signal.SIGINT)
    assert job.finish(timeout=60) == (130, "", "Interrupted.\n")
