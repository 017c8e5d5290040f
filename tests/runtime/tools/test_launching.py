"""Starting a program that is not edited: which `popxl`, `modelling` and mode it gets."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import popxl
import pytest
import torch

import popxl_torch
from popxl_torch import _environment

ROOT = Path(popxl_torch.__file__).parent.parent
OUR_POPXL = ROOT / "popxl_torch" / "api" / "popxl" / "__init__.py"
# Finding the package is enough, and spares importing PyTorch.
PROGRAM = """
import importlib.util, sys
import neighbour, popxl_torch
popxl_torch.activate()
print(importlib.util.find_spec("popxl").origin, __name__, *sys.argv[1:], sep="\\n")
sys.exit(7)
"""
IMPORTS = f"""
import importlib.util, sys
from config.own import FOLDER as a
from modelling.own import FOLDER as b
from utils.own import FOLDER as c
assert (a, b, c) == ("config", "modelling", "utils")
assert importlib.util.find_spec("popxl").origin == {str(OUR_POPXL)!r}
assert not {{"podtune", "transformers"}} & set(sys.modules)
"""
FAKE_SDK = """
import sys, unittest.mock
for name in ("", ".ops", ".streams", ".tensor", ".utils"):
    sys.modules[f"popxl{name}"] = unittest.mock.MagicMock()
"""
CHILD = "import subprocess; subprocess.run([sys.executable, 'project/child.py'], check=True)\n"


@pytest.fixture
def python(tmp_path):
    (tmp_path / "sdk").mkdir()
    (tmp_path / "sdk" / "popxl.py").touch()
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(*arguments, cwd=tmp_path, **variables):
        path = os.pathsep.join([str(tmp_path / "sdk"), str(ROOT)])
        env = {**os.environ, "PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **variables}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    return run


@pytest.fixture(params=["regular", "namespace"])
def project(request, tmp_path):
    folder = tmp_path / "project"
    for name in ("config", "modelling", "utils"):
        (folder / name).mkdir(parents=True)
        (folder / name / "own.py").write_text(f"FOLDER = {name!r}")
        if request.param == "regular":
            (folder / name / "__init__.py").touch()
    (folder / "child.py").write_text(IMPORTS)
    return folder


def assert_succeeded(done):
    assert done.returncode == 0, done.stdout + done.stderr


def test_an_installed_popxl_wins(python, tmp_path):
    assert python("program.py").stdout.splitlines()[0] == str(tmp_path / "sdk" / "popxl.py")


def test_an_sdk_without_its_addons_is_not_given_ours(python):
    done = python("-c", "import popxl_torch; popxl_torch.activate(); import popxl, popxl_addons")
    assert "Install Graphcore's popxl-addons" in done.stderr


def test_the_command_line_says_what_to_install(python, tmp_path):
    (tmp_path / "sdk" / "popxl.py").write_text(FAKE_SDK)
    for name in ("popart", "popdist"):
        (tmp_path / "sdk" / f"{name}.py").write_text("isPopdistEnvSet = bool")
    done = python("-m", "podtune", "generate", "--config", "tiny", "--prompt", "a")
    assert done.returncode == 2 and done.stderr.startswith("Error: The Poplar SDK is enabled, but")


@pytest.mark.parametrize("installed", [["popxl", "popxl_addons"], ["popxl_addons"]])
def test_popxl_and_the_addons_come_from_one_place(python, tmp_path, installed):
    (tmp_path / "sdk" / "popxl.py").unlink()
    for name in installed:
        (tmp_path / "sdk" / f"{name}.py").touch()
    find = "print(*(importlib.util.find_spec(n).origin for n in ('popxl', 'popxl_addons')))"
    done = python("-c", f"import importlib.util, popxl_torch; popxl_torch.activate(); {find}")
    home = tmp_path / "sdk" if "popxl" in installed else OUR_POPXL.parents[1]
    assert [origin.startswith(str(home)) for origin in done.stdout.split()] == [True, True]


@pytest.mark.parametrize("program, folder", [(["../program.py"], "sdk"), (["-m", "program"], "")])
def test_the_launcher_forces_this_runtime(python, tmp_path, program, folder):
    arguments = ["-m", "--help", "--profile"]
    done = python("-m", "popxl_torch", "--listing", *program, *arguments, cwd=tmp_path / folder)
    assert done.stdout.splitlines() == [str(OUR_POPXL), "__main__", *arguments]
    assert done.returncode == 7


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "Name a"),
        (["-m"], "Name a"),
        (["--profile"], "Name a"),
        (["missing.py"], "no script 'missing.py'"),
        (["--fast", "program.py"], "no option '--fast'"),
        (["-m", "missing.train"], "no module 'missing.train'"),
        (["-m", "program.py"], "no module 'program.py'"),
    ],
)
def test_the_launcher_needs_a_program(python, arguments, cause):
    done = python("-m", "popxl_torch", *arguments)
    assert done.returncode == 2 and cause in done.stderr and "usage" in done.stderr


def test_a_script_and_its_subprocess_get_their_own_packages(python, project):
    (project.parent / "utils.py").touch()  # `python SCRIPT` would not look in the working folder
    (project / "train.py").write_text(IMPORTS + CHILD + f"assert sys.path[0] == {str(project)!r}")
    assert_succeeded(python("-m", "popxl_torch", "project/train.py"))


def test_a_module_inside_the_projects_own_modelling_runs(python, project):
    (project / "modelling" / "train.py").write_text(IMPORTS)
    assert_succeeded(python("-m", "popxl_torch", "-m", "modelling.train", cwd=project))


def test_a_program_may_itself_be_called_modelling(python, tmp_path):
    (tmp_path / "modelling.py").write_text("print(__name__)")
    assert python("-m", "popxl_torch", "-m", "modelling").stdout == "__main__\n"


def test_pytest_serves_a_conftest_that_appends_the_project_to_the_path(python, project):
    tests = project / "checks"
    tests.mkdir()
    (tests / "conftest.py").write_text(f"import sys; sys.path.append({str(project)!r}){IMPORTS}")
    (tests / "test_it.py").write_text(f"import sys\ndef test_it(): {CHILD}")
    done = python("-m", "pytest", "-p", "popxl_torch", "project/checks")
    assert_succeeded(done)
    assert "1 passed in" in done.stdout


def test_a_program_without_a_modelling_of_its_own_gets_the_installed_one(python, tmp_path):
    """A stand-in for the installation, since podtune's `modelling` imports PyTorch."""
    for folder in ("site/popxl_torch/_path", "site/modelling", "modelling"):
        (tmp_path / folder).mkdir(parents=True)
    shim = "popxl_torch/_path/modelling.py"
    (tmp_path / "site" / shim).write_text((ROOT / shim).read_text())
    (tmp_path / "site/modelling/__init__.py").write_text("from . import part")
    (tmp_path / "site/modelling/part.py").write_text("print('installed')")
    (tmp_path / "modelling/notes.txt").touch()
    path = os.pathsep.join(["site/popxl_torch/_path", "site"])
    assert python("-S", "-c", "import modelling", PYTHONPATH=path).stdout == "installed\n"


@pytest.mark.parametrize(
    "starter", [["popxl_torch", "program.py"], ["pytest", "-p", "popxl_torch"]]
)
def test_a_bad_device_stops_the_start(python, starter):
    done = python("-m", *starter, POPXL_TORCH_DEVICE="gpu")
    assert done.returncode and not done.stdout and "Traceback" not in done.stderr
    assert "POPXL_TORCH_DEVICE is strict, or" in done.stderr and "'gpu'" in done.stderr


def _doubling_on_two_replicas():
    ir = popxl.Ir(replication=2)
    with ir.main_graph:
        stream = popxl.d2h_stream((), popxl.float32)
        popxl.ops.host_store(stream, popxl.variable(3.0) * 2)
    return ir, stream


@pytest.mark.parametrize("name", ["cpu", "ipu_model", "ipu_hw"])
@pytest.mark.parametrize("value, copies", [("cpu", 1), ("strict", 2)])
def test_the_variable_chooses_the_mode(monkeypatch, name, value, copies):
    monkeypatch.setenv(_environment.DEVICE, value)
    ir, stream = _doubling_on_two_replicas()
    if (name, value) == ("cpu", "strict"):
        with pytest.raises(ValueError, match="one replica"):
            popxl.Session(ir, name)
        return
    with popxl.Session(ir, name) as session, popxl_torch.profile() as profile:
        np.testing.assert_array_equal(session.run()[stream], [6, 6])
    assert profile.by_op["mul"].calls == copies  # fast mode computes equal replicas once


@pytest.mark.parametrize(
    "variable, value, gpus, cause",
    [
        (_environment.DEVICE, "cuda", 0, "needs a GPU.*=cpu works"),
        (_environment.DEVICE, "cuda:2", 2, "GPU 2, but the last one here is cuda:1"),
        (_environment.DEVICE, "cuda:", 2, "cuda:N, not 'cuda:'"),
        (_environment.PROFILE, "yes", 0, "1 or 0, not 'yes'"),
    ],
)
def test_a_session_refuses_a_bad_variable(monkeypatch, variable, value, gpus, cause):
    monkeypatch.setenv(variable, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(ValueError, match=f"^{variable}.*{cause}"):
        popxl.Session(_doubling_on_two_replicas()[0], "ipu_model")


@pytest.mark.parametrize(
    "value, gpus, expected", [("cuda", 2, "cuda:1"), ("cuda:0", 2, "cuda:0"), ("cuda", 1, "cuda:0")]
)
def test_each_process_takes_its_own_gpu_unless_one_is_named(monkeypatch, value, gpus, expected):
    monkeypatch.setenv(_environment.DEVICE, value)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert _environment.fast_device() == expected
