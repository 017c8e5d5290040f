"""What clang compiles runs on PyTorch's threads. test_every_kernel.py has the kernels' values."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from kernel_libraries import fastest_instruction_set, require

from popxl_torch.engine.backends.cpu import build

pytestmark = pytest.mark.usefixtures("threads")


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    require(shutil.which("clang"), "clang")
    path = tmp_path_factory.mktemp("clang") / "loops.so"
    sources = Path(__file__).with_name("shared_loops.c"), Path(build.__file__).with_name("clang.c")
    flags = [*build._flags(fastest_instruction_set()), "-O0", "-shared", "-nostdlib"]
    subprocess.run(["clang", *flags, *sources, "-o", path], check=True, capture_output=True)
    return ctypes.CDLL(str(path))


def visitors_of(function, rows, count, threads, is_parallel):
    """Check that each round ran once, and nothing beyond."""
    visits, visitors = torch.zeros(2, rows + 1, count, dtype=torch.int32)
    addresses = (ctypes.c_void_p(t.data_ptr()) for t in (visits, visitors))
    function(*addresses, count, threads, is_parallel)
    assert (visits[:-1] == 1).all() and not visits[-1].any()
    return visitors[:-1]


@pytest.mark.parametrize("count", [1, 4, 100])
@pytest.mark.parametrize("team", [1, 2, 5])
def test_a_loop_is_shared_among_pytorchs_threads(team, count, loops):
    torch.set_num_threads(team)
    torch.ones(1 << 20)  # This starts them.
    earlier = {thread.id for thread in psutil.Process().threads()}
    visitors = visitors_of(loops.visit, 16, count, team, True)
    assert set(visitors.unique().tolist()) <= earlier
    assert {len(static.unique()) for static in visitors[::4]} == {min(team, count)}


@pytest.mark.parametrize("is_parallel", [False, True])
def test_a_loop_inside_another_stays_on_its_thread(is_parallel, loops):
    first, second = visitors_of(loops.visit_inside, 32, 10, 2, is_parallel).chunk(2)
    assert len(first.unique()) == len(second.unique()) == 1 and first[0, 0] != second[0, 0]
