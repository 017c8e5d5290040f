"""Building the C kernels, and doing without them."""

import ctypes
import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import popxl
import popxl_addons as addons
import pytest
import torch

import popxl_torch
from popxl_torch.engine.backends.cpu import build, trial
from popxl_torch.engine.backends.cpu.library import Library, recorded_calls
from popxl_torch.engine.backends.cpu.processor import cpuinfo_words
from popxl_torch.fast import Device, kernels_used

FOLDER = Path(build.__file__).parent
pytestmark = pytest.mark.skipif(not build.instruction_sets(), reason="no header suits this CPU")


@pytest.fixture
def unbuilt():
    build.default_library.cache_clear()
    yield
    build.default_library.cache_clear()


def multiply_and_profile():
    ir, weight = popxl.Ir(), np.arange(90_000).reshape(300, 300) % 7
    with ir.main_graph:
        x = popxl.constant(np.eye(1, 300), popxl.float16)
        stream = addons.host_store(x @ popxl.variable(weight, popxl.float16))
    with popxl.Session(ir, Device("cpu")) as session, popxl_torch.profile() as profile:
        np.testing.assert_array_equal(session.run()[stream], weight[:1])
    return profile


@pytest.mark.parametrize(
    "compiler, reason",
    [
        ("no-such-compiler", "Install a C compiler.*no-such-compiler"),
        ("false", "false failed: exit status 1"),
        ("cc -fno-such-option", "cc failed: .*error.*no-such-option"),
    ],
)
def test_a_failed_build_warns_once_and_pytorch_takes_over(compiler, reason, monkeypatch, unbuilt):
    monkeypatch.setenv("CC", compiler)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        profiles = [multiply_and_profile() for _ in range(2)]
    (warning,) = caught
    assert re.search(f"cannot build its C kernels.*{reason}", str(warning.message))
    assert all("packed_matmul: embedding_bag" in profile.by_kernel for profile in profiles)


def test_the_default_library_is_built_and_used():
    assert "packed_matmul: panels" in multiply_and_profile().by_kernel


def test_the_library_is_built_once_and_also_without_a_cache(tmp_path, monkeypatch):
    fastest = build.instruction_sets()[0]
    sizes = build.load(fastest).sizes
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.delattr(trial, "check")
        assert build.load(fastest).sizes == sizes
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert build.load(fastest).sizes == sizes


def test_a_damaged_library_is_built_again(tmp_path, monkeypatch):
    """Loading one can crash, so another process does it, with a compiler that only copies."""
    fastest = build.instruction_sets()[0]
    good = Path(build.load(fastest)._functions._name)
    compiler = tmp_path / "cc"
    compiler.write_text(f'for last; do :; done; cp "{good}" "$last"')
    monkeypatch.setenv("CC", f"sh {compiler}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    program = f"""
from pathlib import Path
from {build.__name__} import load

sizes = load({fastest!r}).sizes
(path,) = Path({str(tmp_path)!r}).glob("popxl_torch/*")
content, half = path.read_bytes(), path.stat().st_size // 2
for damaged in (content[:half], b"", bytes(len(content)), content[:half] + bytes(half)):
    path.unlink()  # It is still mapped.
    path.write_bytes(damaged)
    assert load({fastest!r}).sizes == sizes
    assert path.read_bytes() == content
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=FOLDER.parents[3])


def test_a_miscompiled_library_is_neither_used_nor_kept(tmp_path, monkeypatch, unbuilt):
    """This compiler gets one constant of GELU wrong, and does not optimise, to save time."""
    compiler = tmp_path / "cc"
    compiler.write_text(f"""
for each; do
  shift
  case $each in */rows.c) sed s/0.044715/0.034715/ "$each" > "{tmp_path}/rows.c"
                          each="{tmp_path}/rows.c" ;; esac
  set -- "$@" "$each"
done
exec cc "$@" -O0 -I "{FOLDER}"
""")
    monkeypatch.setenv("CC", f"sh {compiler}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        profiles = [multiply_and_profile() for _ in range(2)]
    (warning,) = caught
    assert warning.category is build.KernelBuildWarning
    assert "the kernel one_pass for gelu is wrong in torch.float32" in str(warning.message)
    assert all("packed_matmul: embedding_bag" in profile.by_kernel for profile in profiles)
    assert not any((tmp_path / "popxl_torch").iterdir())


def entry_points(library):
    sources = "".join(path.read_text() for path in FOLDER.glob("*.c"))
    names = set(re.findall(r"^int (\w+)\(const int64_t \*args\)", sources, re.MULTILINE))
    unused = {"sizes"} if "avx512_bf16" in cpuinfo_words() else {"sizes", "panels_in_pairs"}
    return sorted(filter(library.has, names - unused))


def test_the_trial_notices_any_entry_point_that_does_nothing():
    class Lacking(Library):
        def call(self, name, *arguments):
            return 0 if name == lost else super().call(name, *arguments)

        def address(self, name):
            return ctypes.cast(nothing, ctypes.c_void_p).value if name == lost else address(name)

    good, nothing = build.default_library(), ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
    address, names = good.address, entry_points(good)
    assert {"attend_backward", "copy", "replay", "thin"} < set(names)
    torch.use_deterministic_algorithms(True)  # New tensors hold NaN, and no earlier result.
    try:
        for lost in names:
            with pytest.raises(trial.TrialError):
                trial.check(Lacking(good._functions))
                pytest.fail(f"{lost} is not tried")
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_trial_neither_feels_nor_changes_the_callers_state():
    library, random_state, calls = build.default_library(), torch.get_rng_state(), []
    earlier = recorded_calls.set(calls)
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    try:
        with kernels_used() as used, torch.inference_mode(), torch.autocast("cpu"):
            trial.check(library)
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
        recorded_calls.reset(earlier)
    assert not used and not calls and torch.backends.mkldnn.enabled
    assert torch.equal(torch.get_rng_state(), random_state)


def test_only_the_headers_of_instruction_sets_use_intrinsics():
    intrinsic = re.compile(r"\b(_mm\d*_\w+|__m\d+|_cvt\w+|v\w+_[fsu](8|16|32))|intrin\.h|neon\.h")
    assert all(intrinsic.search(path.read_text()) for path in FOLDER.glob("simd/*.h"))
    assert [path.name for path in FOLDER.glob("*.[ch]") if intrinsic.search(path.read_text())] == []
