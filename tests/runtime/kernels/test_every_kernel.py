"""Every kernel that a backend lists gives what its op's plain form does."""

import itertools

import pytest
import torch
from kernel_cases import CASES
from kernel_libraries import (
    X86,
    clang_library,
    emulated_avx512,
    emulated_neon,
    fastest_instruction_set,
    kernels_of,
    native_library,
)
from torch.utils._pytree import tree_leaves, tree_map

from popxl_torch.engine.backends.cpu import build, cpu_backend
from popxl_torch.engine.backends.cpu.library import TYPES, Library
from popxl_torch.engine.backends.cpu.processor import Processor
from popxl_torch.engine.backends.protocol import Operand
from popxl_torch.engine.ops.attention import ATTENTION, ATTENTION_GRADIENTS
from popxl_torch.engine.ops.quantized import QUANTIZED_MATMUL
from popxl_torch.engine.ops.random import DROPOUT

pytestmark = pytest.mark.usefixtures("threads")


EMULATED = {"neon": emulated_neon, "simde": emulated_avx512}
# An op for each way in which the kernels divide their work.
THREADED = ["attention", "attention_gradients", "paged_attention", "gelu", "rms_norm_gradients"]
THREADED += ["matmul_into", "packed_matmul", "quantized_matmul", "head_gradients"]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in (*EMULATED, "clang")]


@pytest.fixture(scope="module", params=[None, *X86, *SLOW])
def library(request, tmp_path_factory):
    if request.param in EMULATED and request.param not in build.instruction_sets():
        with EMULATED[request.param](tmp_path_factory.mktemp(request.param)) as emulated:
            yield emulated
    elif request.param == "clang":
        yield clang_library()
    else:
        yield request.param and native_library(request.param)


def strided(t):
    """A copy in which the last axis is the slowest, and no element is next to another."""
    room = t.new_empty((*t.shape[::-1], 2))[..., 0]
    return room.permute(tuple(reversed(range(t.dim())))).copy_(t)


def assert_agree(kernel, found, expected, dtype):
    """To within the rounding of the operands' type, relative to the largest result."""
    found, expected = tree_leaves(found), tree_leaves(expected)
    count = 1 if kernel.op is ATTENTION else len(expected)  # Its statistics are its own affair.
    assert len(found) == len(expected)
    for ours, theirs in zip(found[:count], expected):
        least = 1e-4 if kernel.op is QUANTIZED_MATMUL else 3e-6  # It rounds rows to 16 bits.
        scale = max([1, *theirs.abs().flatten().topk(min(1, theirs.numel())).values.tolist()])
        atol = max(torch.finfo(dtype).eps, least) * scale * theirs.is_floating_point()
        where = f"{kernel.name}, {dtype}"
        torch.testing.assert_close(ours, theirs, atol=atol, rtol=0, msg=f"{where}: {{}}".format)
        if kernel.op is DROPOUT:
            assert torch.equal(ours == 0, theirs == 0), where


def check(kernel, backend, library, operands, attrs, dtype):
    def plain():
        return kernel.op.run(*tree_map(torch.clone, operands), **attrs)

    def run():
        return tree_leaves(kernel.run(*given, **attrs))

    given = kernel.packed(operands)
    for number in kernel.weights if kernel.weight_layout else ():
        assert torch.equal(given[number].unpack(), operands[number])
    if kernel.op is ATTENTION_GRADIENTS:
        given[1] = kernels_of(library, ATTENTION)[0].run(*operands[2:], **attrs)[1]
    if not kernel.capturable or type(library) is not Library:  # An emulator has other addresses.
        expected = plain()
        return assert_agree(kernel, run(), expected, dtype)
    capture = backend.capture(lambda: 0)
    rounds = [capture.watch(kernel, run), None]  # The second must come from the recording.
    for loop in rounds:
        expected = plain()
        assert_agree(kernel, capture(loop), expected, dtype)
        for t in tree_leaves(given):
            if torch.is_tensor(t) and t.is_floating_point():
                t.copy_(t.flatten().roll(1).view(t.shape) * 0.75)


@pytest.mark.parametrize("name", CASES)
def test_a_kernel_gives_what_the_plain_form_does(name, library):
    """Whatever the strides, and if it claims to be capturable, also when it is replayed."""
    check_cases(name, library, (torch.clone, strided))


@pytest.mark.slow
@pytest.mark.parametrize("count", [16, 64])
@pytest.mark.parametrize("name", THREADED)
def test_many_threads_give_the_same(name, count):
    torch.set_num_threads(count)
    check_cases(name, native_library(fastest_instruction_set()), [torch.clone])


def check_cases(name, library, layouts):
    backend = cpu_backend(Processor(), library)
    listed = backend.kernels
    assert {kernel.op.name for kernel in listed} <= set(CASES)
    for kernel in (kernel for kernel in listed if kernel.op.name == name):
        torch.manual_seed(0)
        count = 0
        for dtype, lay_out in itertools.product(TYPES, layouts):
            for operands, attrs in CASES[name](dtype):
                tensors = operands[0][:1] if kernel.op.collective else operands
                if kernel.accepts(*(Operand(tuple(t.shape), t.dtype) for t in tensors), **attrs):
                    check(kernel, backend, library, tree_map(lay_out, operands), attrs, dtype)
                    count += 1
        assert count, f"{kernel.name} accepts no case"
