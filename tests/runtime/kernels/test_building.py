"""Building the C kernels, and doing without them."""

import re
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import popxl
import popxl_addons as addons
import pytest

import popxl_torch
from popxl_torch.engine.backends.cpu import build
from popxl_torch.fast import Device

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


def test_only_the_headers_of_instruction_sets_use_intrinsics():
    intrinsic = re.compile(r"\b(_mm\d*_\w+|__m\d+|_cvt\w+|v\w+_[fsu](8|16|32))|intrin\.h|neon\.h")
    assert all(intrinsic.search(path.read_text()) for path in FOLDER.glob("simd/*.h"))
    assert [path.name for path in FOLDER.glob("*.[ch]") if intrinsic.search(path.read_text())] == []
