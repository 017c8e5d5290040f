"""Fine-tuning in two processes, on one host and on two, against the same run in one."""

import os
import shutil
import signal
import subprocess

import pytest
from cluster_jobs import (
    PODTUNE,
    ROOT,
    STAND_IN,
    TORCHRUN,
    free_port,
    is_running,
    losses,
    unavailable,
    wait_until,
)

import podtune

pytestmark = pytest.mark.slow

DATA = ROOT / "config/tiny.jsonl"
RUN = {
    "model": "tiny",
    "device": "cpu",
    "precision": "float32",
    "dropout": 0,
    "sequence_length": 64,
    "batch_size": 3,
    "learning_rate": 3e-3,
    "schedule": "constant",
}
FLAGS = [f"--{name}={value}" for name, value in RUN.items()]
STEPS = 8
MPIRUNS = ["mpirun.openmpi --allow-run-as-root --oversubscribe", "mpirun.mpich"]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    output = tmp_path_factory.mktemp("alone")
    podtune.finetune(**RUN, data=DATA, steps=STEPS, output=output)
    assert losses(output)[-1] < losses(output)[0] - 0.5
    return pytest.approx(losses(output), abs=1e-4)


def test_a_tensor_parallel_group_spans_processes(tmp_path, capfd, expected):
    run = podtune.finetune(**RUN, data=DATA, steps=STEPS, output=tmp_path, tp=2, instances=2)
    assert losses(tmp_path) == expected
    assert (run.model, run.loss, run.settings.tp) == (tmp_path / "model", losses(tmp_path)[-1], 2)
    assert capfd.readouterr().err.count(f"Step {STEPS}/{STEPS}") == 1


def test_a_data_parallel_run_is_stopped_and_resumed_then_loses_a_worker(start, tmp_path, expected):
    output = tmp_path / "run"
    words = [*PODTUNE, "finetune", *FLAGS, "--data", DATA, "--output", output, "--resume", "true"]
    words += ["--steps", 100_000, "--tp", 2, "--dp", 2, "--instances", 2]

    def train_beyond(steps):
        job, metrics = start(*words), output / "metrics.jsonl"
        wait_until(
            lambda: (
                job.process.poll() is not None
                or (metrics.exists() and metrics.read_text().count("\n") > steps)
            )
        )
        assert job.process.poll() is None, job.finish()
        return job, job.children()

    job, _ = train_beyond(STEPS)
    os.killpg(job.pid, signal.SIGINT)
    status, _, err = job.finish()
    assert (status, err.count("Interrupted."), "Traceback" in err) == (130, 1, False)
    assert losses(output)[:STEPS] == expected
    saved = len(losses(output))
    assert (output / f"checkpoints/step-{saved}").is_dir()

    job, workers = train_beyond(saved)
    os.kill(workers[1], signal.SIGKILL)
    status, _, err = job.finish(timeout=60)
    assert (status, err.count("Error"), "Traceback" in err) == (1, 1, False)
    assert f"(pid {workers[1]}) was killed by SIGKILL" in err
    assert not any(map(is_running, workers))


def test_torchrun_restarts_and_resumes_after_a_worker_dies(start, tmp_path, expected):
    output, port = tmp_path / "run", free_port()
    torchrun = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", f"--master-port={port}"]
    words = ["finetune", *FLAGS, "--data", DATA, "--output", output, "--resume", "true", "--dp", 2]
    # The second process is to arrive while the store still has only the last attempt's ports.
    late = '[ "$RANK $TORCHELASTIC_RESTART_COUNT" = "0 1" ] && sleep 5; exec "$0" "$@"'
    torchrun += ["--no-python", "sh", "-c", late]
    job = start(*torchrun, *PODTUNE, *words, "--steps", 60, "--save_every", 4)
    wait_until(lambda: job.process.poll() is not None or any(output.glob("checkpoints/step-*")))
    os.kill(job.children()[1], signal.SIGKILL)
    status, _, err = job.finish()
    assert (status, err.count("Resuming")) == (0, 1), err
    assert (len(losses(output)), losses(output)[:STEPS]) == (60, expected)


@pytest.mark.parametrize("mpirun", MPIRUNS)
def test_the_tasks_of_mpirun_are_one_job(start, tmp_path, expected, mpirun):
    if not shutil.which(mpirun.split()[0]):
        unavailable(f"needs {mpirun.split()[0]}")
    words = ["finetune", *FLAGS, "--data", DATA, "--output", "run", "--steps", STEPS, "--dp", 2]
    status, _, err = start(*mpirun.split(), "-n", 2, *PODTUNE, *words).finish()
    assert (status, err.count(f"Step {STEPS}/{STEPS}")) == (0, 1), err
    assert losses(tmp_path / "run") == expected


class Host:
    """A network namespace, and a mount namespace in which the other host's folder is hidden."""

    def __init__(self, start, index, folders):
        self._start, self._index, self.folder = start, index, folders[index]
        hide = 'mount -t tmpfs none "$0" && echo ready && exec cat'
        self._keeper = start("unshare", "--net", "--mount", "sh", "-c", hide, folders[1 - index])
        self._keeper.read_line()
        self.pid = self._keeper.pid
        self._inside = ["nsenter", f"--target={self.pid}", "--net", "--mount", "env", "-C"]
        self._inside.append(str(self.folder))

    def ip(self, words):
        subprocess.run([*self._inside, "ip", *words.split()], check=True)

    def torchrun(self, *words):
        place = f"--nnodes 2 --node-rank {self._index} --master-addr 10.0.0.1".split()
        env = {"GLOO_SOCKET_IFNAME": None, "XDG_CACHE_HOME": str(self.folder)}
        return self._start(*self._inside, *TORCHRUN, *place, *words, cwd=self.folder, env=env)


@pytest.fixture
def hosts(start, tmp_path, monkeypatch):
    """Two hosts with their own copies of the data, and nothing in common but a cable."""
    monkeypatch.setenv("PATH", "/usr/sbin", prepend=os.pathsep)
    if not all(map(shutil.which, ["ip", "unshare", "nsenter"])):
        unavailable("Network namespaces need iproute2 and util-linux.")
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        unavailable("Network namespaces need root.")
    folders = [tmp_path / "first", tmp_path / "second"]
    for folder in folders:
        folder.mkdir()
        shutil.copy(DATA, folder / f"{folder.name}.jsonl")
    first, second = hosts = [Host(start, index, folders) for index in range(2)]
    first.ip(f"link add cable type veth peer name cable netns {second.pid}")
    for number, host in enumerate(hosts, 1):
        host.ip(f"address add 10.0.0.{number}/24 dev cable")
        host.ip("link set cable up")
        host.ip("link set lo up")
    return hosts


def _finetune(hosts, *flags):
    """Each host's status and output. Only the first is given --output."""
    first, second = hosts
    jobs = [
        first.torchrun(
            ROOT / "run_finetune.py", *FLAGS, *flags, "--data=first.jsonl", "--output=run"
        ),
        second.torchrun("-m", "podtune", "finetune", *FLAGS, *flags, "--data=second.jsonl"),
    ]
    return [job.finish() for job in jobs]


def test_two_hosts_train_and_resume_at_another_layout(hosts, expected):
    for flags in (["--tp=2", f"--steps={STEPS // 2}"], ["--dp=2", f"--steps={STEPS}"]):
        first, second = _finetune(hosts, *flags, "--resume=true")
        assert (first[0], second[:2]) == (0, (0, "")), (first, second)
        assert first[1].startswith("Saved the model in run/model")
        assert "Step" not in second[2]
    assert "Step 1/" not in first[2]
    assert losses(hosts[0].folder / "run") == expected
    assert not list(hosts[1].folder.rglob("*.safetensors"))


def test_two_hosts_refuse_a_mismatch_by_name(hosts):
    with (hosts[1].folder / "second.jsonl").open("a") as file:
        file.write('{"text": "One more."}\n')
    for status, _, err in _finetune(hosts, "--tp=2"):
        (message,) = (line for line in err.splitlines() if line.startswith("Error: "))
        assert status != 0
        assert "The processes differ in" in message
        assert "data (" in message
    assert not (hosts[0].folder / "run").exists()


def test_a_host_that_vanishes_ends_the_job(hosts):
    jobs = [host.torchrun(STAND_IN[1], "collectives", "--tp=2") for host in hosts]
    pids = jobs[0].announced_workers()
    hosts[1].ip("link set cable down")
    wait_until(lambda: not any(map(is_running, pids)), 60)
    for job, other in zip(jobs, (1, 0)):
        errors = (line for line in job.process.stderr if line.startswith("Error: "))
        assert f"Lost contact with process {other} (pid {pids[other]} " in next(errors)
