"""podtune as a user installs it: outside the checkout, from a wheel or from Git."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]

REPORT = """
import importlib.util, json
hidden = ["popxl", "popxl_addons", "popdist", "popart", "config", "tests"]
visible = [name for name in hidden if importlib.util.find_spec(name)]
import podtune, modelling, popxl_torch, popxl, popxl_addons
files = [module.__file__ for module in (podtune, modelling, popxl_torch, popxl, popxl_addons)]
print(json.dumps({"visible": visible, "files": files}))
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT, cwd=folder)
    return next(folder.glob("podtune-*.whl"))


def git_url(folder):
    return f"git+{CHECKOUT.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_commands_run(package, tmp_path):
    home = tmp_path / "environment"
    python, podtune = home / "bin" / "python", home / "bin" / "podtune"
    venv.create(home, symlinks=True)
    run(*PIP, "--python", python, "install", "--no-deps", package(tmp_path), cwd=tmp_path)
    # Borrowing the dependencies saves installing PyTorch again. A folder added in this way does
    # not have its own .pth files read, so the editable checkout stays out of sight.
    [site_packages] = home.glob("lib/*/site-packages")
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    report = json.loads(run(python, "-c", REPORT, cwd=tmp_path))
    assert report["visible"] == []
    assert all(site_packages in Path(file).parents for file in report["files"]), report

    run(podtune, "finetune", "--config", "tiny", "--output", "run", cwd=tmp_path)
    flags = ["--config", "tiny", "--model", "run/model", "--prompt", "Capital of Peru:"]
    assert run(podtune, "generate", *flags, cwd=tmp_path) == " Lima\n"
