"""Systems unlike the one that runs the tests: macOS's names, and users with no home to write in."""

import fcntl
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from podtune.atomic import DurableFolder
from podtune.distributed.lifelines import Lifelines

ROOT = Path(__file__).parents[2]


def test_a_save_reaches_the_drive_where_fsync_does_not(tmp_path, monkeypatch):
    flushed = []

    def control(descriptor, command):
        flushed.append((os.fstat(descriptor).st_ino, command))
        raise OSError("This file system lacks it.")

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    DurableFolder(tmp_path).write("file", b"content")
    assert flushed == [(path.stat().st_ino, 51) for path in (tmp_path / "file", tmp_path)]


def test_an_idle_connection_is_probed_under_either_name(monkeypatch):
    monkeypatch.delattr(socket, "TCP_KEEPIDLE", raising=False)
    monkeypatch.setattr(socket, "TCP_KEEPALIVE", 16, raising=False)
    monkeypatch.setattr(Lifelines, "_watch", lambda *_: None)
    connection = Mock()
    Lifelines(print)._hold(connection)
    connection.setsockopt.assert_any_call(socket.IPPROTO_TCP, 16, 10)


def test_matplotlib_says_nothing_of_its_cache(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 2.0}\n')
    program = "import pathlib, podtune.training.plot as p; p.save_plot(pathlib.Path())"
    env = {**os.environ, "PYTHONPATH": ROOT, "MPLCONFIGDIR": tmp_path / "metrics.jsonl/cache"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=env, capture_output=True
    )
    assert (done.stderr, (tmp_path / "loss.png").exists()) == (b"", True)


@pytest.mark.slow
@pytest.mark.parametrize("has_home", [True, False])
def test_finetuning_needs_no_home_to_write_in(tmp_path, has_home):
    """Under another id in a user namespace, even root must obey a folder's permissions."""
    home, temporary = tmp_path / "home", tmp_path / "tmp"
    home.mkdir(mode=0o555)
    temporary.mkdir()
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": ROOT, "TMPDIR": temporary}
    env.update({"HOME": home} if has_home else {})
    stranger = ["unshare", "--map-user=54321", sys.executable, "-m", "podtune"]
    words = ["finetune", "--config", "tiny", "--steps", "2", "--offload", "disk", "--output", "run"]
    done = subprocess.run(
        [*stranger, *words], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "C kernels" not in done.stderr, done.stderr
    assert (tmp_path / "run/loss.png").exists()
    assert sorted(os.listdir(tmp_path)) == ["home", "run", "tmp"]
    assert not [*home.iterdir(), *temporary.glob("podtune*")]
