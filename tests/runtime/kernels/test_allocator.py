"""Where tensors get their memory."""

import os
from pathlib import Path

import pytest
import torch

from popxl_torch.engine.backends.cpu import allocator
from popxl_torch.engine.ir import dtypes
from popxl_torch.engine.ir.graph import Spec
from popxl_torch.engine.runtime.memory import HOST, BufferLocation


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_an_empty_slot_takes_only_the_pages_that_are_written():
    """A plan counts only the filled places of a key-value cache."""
    mode = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if mode.exists() and "[always]" in mode.read_text():
        pytest.skip("this system gives huge pages unasked")
    before = resident_bytes()
    held = BufferLocation(HOST).empty(Spec((128, 1 << 20), dtypes.float32))
    held[:, 0] = 1
    assert resident_bytes() - before < 32 << 20


def test_huge_pages_start_at_a_boundary_and_take_no_more_than_their_size():
    before = resident_bytes()
    held = [allocator.empty_in_huge_pages((9 << 18,), torch.uint8).zero_() for _ in range(32)]
    assert {tensor.data_ptr() % (2 << 20) for tensor in held} == {0}
    assert resident_bytes() - before < 80 << 20  # They hold 72 MiB.


@pytest.mark.parametrize("count", [8, 1 << 23])
def test_kernels_get_the_hosts_memory_whatever_the_default_device(count):
    with torch.device("meta"):
        assert allocator.activation((count,)).is_cpu
        assert allocator.empty_in_huge_pages((count,), torch.float32).is_cpu
        assert allocator.recycled(count, torch.float32).is_cpu


def test_memory_is_recycled_only_when_no_view_of_it_is_left():
    view = allocator.recycled(1 << 23, torch.float32)[:5]
    other, address = allocator.recycled(1 << 23, torch.float32), view.data_ptr()
    assert other.data_ptr() != address
    del view
    assert allocator.recycled(1 << 24, torch.bfloat16).data_ptr() == address
