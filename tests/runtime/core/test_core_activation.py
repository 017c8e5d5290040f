"""Which `popxl` a program gets: an installed one, unless `python -m popxl_torch` runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import popxl_torch

ROOT = Path(popxl_torch.__file__).parent.parent
# Finding the package is enough, and spares importing PyTorch.
PROGRAM = """
import importlib.util, sys
import neighbour, popxl_torch
popxl_torch.activate()
print(importlib.util.find_spec("popxl").origin, __name__, *sys.argv[1:], sep="\\n")
sys.exit(7)
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "sdk").mkdir()
    (tmp_path / "sdk" / "popxl.py").touch()
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "program.py").write_text(PROGRAM)

    def run(*arguments, cwd=tmp_path):
        env = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "sdk"), str(ROOT)])}
        command = [sys.executable, *arguments]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    return run


def test_an_installed_popxl_wins(python, tmp_path):
    assert python("program.py").stdout.splitlines()[0] == str(tmp_path / "sdk" / "popxl.py")


@pytest.mark.parametrize("program, folder", [(["../program.py"], "sdk"), (["-m", "program"], "")])
def test_the_launcher_forces_this_runtime(python, tmp_path, program, folder):
    done = python("-m", "popxl_torch", *program, "-m", "--help", cwd=tmp_path / folder)
    ours = ROOT / "popxl_torch" / "api" / "popxl" / "__init__.py"
    assert done.stdout.splitlines() == [str(ours), "__main__", "-m", "--help"]
    assert done.returncode == 7


@pytest.mark.parametrize(
    "arguments, cause", [([], "Name a"), (["-m"], "Name a"), (["missing.py"], "missing.py")]
)
def test_the_launcher_needs_a_program(python, arguments, cause):
    done = python("-m", "popxl_torch", *arguments)
    assert done.returncode == 2 and cause in done.stderr and "usage" in done.stderr
