"""Commands as a user starts them, and the processes and sockets that they leave."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PODTUNE = [sys.executable, "-m", "podtune"]
STAND_IN = [sys.executable, Path(__file__).with_name("cluster_stand_ins.py")]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 240


class Job:
    """It has a process group of its own, as under a shell."""

    def __init__(self, words, cwd, env=None, **streams):
        env = {**os.environ, "PYTHONPATH": str(ROOT), "TMPDIR": str(cwd), **(env or {})}
        self.process = subprocess.Popen(
            [str(word) for word in words],
            cwd=cwd,
            env={name: value for name, value in env.items() if value is not None},
            text=True,
            start_new_session=True,
            **{**dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE), **streams},
        )
        self.pid = self.process.pid

    def read_line(self):
        line = self.process.stdout.readline()
        assert line, self.finish()
        return line

    def announced_workers(self):
        return json.loads(self.read_line())

    def finish(self, input=None, timeout=PATIENCE):
        """The status, standard output and standard error."""
        out, err = self.process.communicate(input, timeout)
        return self.process.returncode, out, err

    def children(self):
        lists = Path(f"/proc/{self.pid}/task").glob("*/children")
        return sorted(int(pid) for path in lists for pid in path.read_text().split())

    def kill(self):
        if self.process.poll() is None:
            for pid in [*self.children(), self.pid]:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.process.communicate()


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition, timeout=PATIENCE):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listening(pids):
    """The hosts, as /proc spells them, on which these processes accept TCP connections."""
    links = {os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()}
    owned = {os.path.basename(link) for link in links}
    tables = [path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*")]
    rows = [row.split() for table in tables for row in table]
    return {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in owned}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def losses(output):
    return [
        json.loads(line)["loss"] for line in (output / "metrics.jsonl").read_text().splitlines()
    ]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
