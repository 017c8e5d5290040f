"""A run outlives its terminal and the readers of its output."""

import os
import pty
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from watched_runs import checkpoints, metrics, signalled

from podtune.cli import main

ROOT = Path(__file__).resolve().parents[3]
TINY = ["finetune", "--config", "tiny", "--output", "run"]
ENDLESS = ["--steps", "1000000"]
PROCESSES = ["1", pytest.param("2", marks=pytest.mark.slow)]


@pytest.fixture(autouse=True)
def without_nohup():
    earlier = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, earlier)


@contextmanager
def started(flags, output, prefix=()):
    """Runs the command with both its streams on the descriptor `output`, which is closed here."""
    command = [*prefix, sys.executable, "-m", "podtune", *TINY, *flags]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "PYTHONUNBUFFERED": ""}
    streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    with subprocess.Popen(command, env=environment, **streams) as process:
        os.close(output)
        try:
            yield process
        finally:
            process.kill()


def steps_taken():
    path = Path("run/metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def wait_for_steps(process, count):
    goal = steps_taken() + count
    while steps_taken() < goal:
        assert process.poll() is None
        time.sleep(0.05)


def dead_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


@pytest.mark.parametrize("instances", PROCESSES)
def test_a_run_that_nobody_reads_succeeds(instances):
    with started(["--steps", "2", "--instances", instances], dead_pipe()) as process:
        assert process.wait() == 0
    assert Path("run/model/model.safetensors").exists()


@pytest.mark.slow
def test_a_run_whose_log_is_full_succeeds():
    with started(["--steps", "2"], os.open("/dev/full", os.O_WRONLY)) as process:
        assert process.wait() == 0


@pytest.mark.slow
@pytest.mark.parametrize("instances", ["1", "2"])
def test_ctrl_c_through_tee_saves(instances):
    reader, writer = os.pipe()
    with started([*ENDLESS, "--instances", instances], writer) as process:
        wait_for_steps(process, 1)
        os.close(reader)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert checkpoints() == [f"step-{steps_taken()}"]


@pytest.mark.parametrize("instances", PROCESSES)
def test_a_hang_up_saves_with_the_terminal_gone(instances):
    window, terminal = pty.openpty()
    with started([*ENDLESS, "--instances", instances], terminal) as process:
        wait_for_steps(process, 1)
        os.close(window)
        process.send_signal(signal.SIGHUP)
        assert process.wait() == 129
    assert checkpoints() == [f"step-{steps_taken()}"]


@pytest.mark.slow
@pytest.mark.parametrize("instances", ["1", "2"])
def test_under_nohup_only_other_signals_stop_a_run(instances):
    with started([*ENDLESS, "--instances", instances], dead_pipe(), ["nohup"]) as process:
        wait_for_steps(process, 1)
        process.send_signal(signal.SIGHUP)
        wait_for_steps(process, 30)
        process.terminate()
        assert process.wait() == 143
    assert checkpoints() == [f"step-{steps_taken()}"]


def test_a_hang_up_that_comes_twice_still_saves():
    signal.signal(signal.SIGHUP, lambda *_: None)  # A fault must not end the tests.
    with signalled(2, signal.SIGHUP, signal.SIGHUP):
        assert main([*TINY, "--steps", "3"]) == 129
    assert checkpoints() == ["step-2"]


def test_an_ignored_hang_up_stays_ignored():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with signalled(2, signal.SIGHUP):
        assert main([*TINY, "--steps", "3"]) == 0
    assert len(metrics()) == 3
