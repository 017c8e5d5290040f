"""Loading must never hold a second copy of the model, nor a worker another's shards."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from benchmarks.harness import memory_gib
from benchmarks.loading import GPTJ_6B
from benchmarks.models import write_random_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's counters"),
]

SHAPE = {**GPTJ_6B, "n_embd": 2048, "n_layer": 10, "vocab_size": 8192}
MODEL_GIB = 1.0
WORKING_GIB = 5 * 2048 * 8192 * 2 / 2**30  # a few copies of the largest tensor


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gigabyte") / "model"
    write_random_model(folder, SHAPE)
    size = sum(path.stat().st_size for path in folder.iterdir())
    assert size / 2**30 == pytest.approx(MODEL_GIB, rel=0.01)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def idle():
    return max(peaks("tiny", 1))


def peaks(model, instances):
    """The most anonymous memory of the command's process, and of each that it starts."""
    flags = f"--tp 4 --instances {instances} --device cpu --precision float16 --offload none"
    command = [sys.executable, "-m", "podtune", "generate", "--model", str(model), *flags.split()]
    found = {}
    with subprocess.Popen(
        [*command, "--prompt", "Hi", "--max_new_tokens", "2"], cwd=Path(__file__).parents[3]
    ) as process:
        while process.poll() is None:
            for pid in (process.pid, *children(process.pid)):
                with suppress(OSError, StopIteration):  # It has just ended.
                    found[pid] = max(found.get(pid, 0), memory_gib(pid, "RssAnon"))
            time.sleep(0.01)
    assert process.returncode == 0
    return sorted(found.values())


def children(pid):
    with suppress(OSError):
        lists = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")]
        return [int(child) for each in lists for child in each.split()]
    return []


@pytest.mark.parametrize("instances", [1, 4])
def test_each_process_holds_little_more_than_its_shards(model, idle, instances):
    growths = [peak - idle for peak in peaks(model, instances)[-instances:]]
    share = MODEL_GIB / instances
    assert len(growths) == instances
    assert all(0.8 * share < growth < share + WORKING_GIB for growth in growths), growths
