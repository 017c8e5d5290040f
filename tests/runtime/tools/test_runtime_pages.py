"""Keeps the runtime's pages true: their lists of names, their example and its output."""

import functools
import importlib
import inspect
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import popxl
import pytest

ROOT = Path(__file__).resolve().parents[3]
MANUAL = (ROOT / "docs" / "runtime.md").read_text()
EXAMPLE = ROOT / "examples" / "plain_popxl.py"
PACKAGES = ("popxl", "popxl_addons", "popart", "popdist")


def table(heading, prefix=""):
    """Each name of a section, with its module."""
    page = (ROOT / "docs" / "runtime-coverage.md").read_text()
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `([\w.]+)` \|.* `([\w. ]+)` \|$", section, re.MULTILINE)
    return [(prefix + module, name) for module, names in rows for name in names.split()]


COVERED = table("PopXL") + table("The addons", "popxl_addons.")
LEFT_OUT = table("Left out")


def resolve(module, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def public_members():
    """The functions and classes of our own that can be imported without an underscore."""
    names = list(PACKAGES)
    for package in map(importlib.import_module, PACKAGES):
        names += [m.name for m in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    for name in (name for name in names if "._" not in name):
        module = importlib.import_module(name)
        for key, member in vars(module).items():
            is_code = inspect.isfunction(member) or inspect.isclass(member)
            if is_code and key[0] != "_" and f"{member.__module__}.".startswith(f"{name}."):
                yield f"{name}.{key}", member


def test_the_page_lists_every_public_name_and_no_other():
    listed = {id(resolve(*entry)) for entry in COVERED + LEFT_OUT}
    members = dict(public_members())
    assert "popxl.ops.add" in members and "popxl_addons.layers.linear.Linear" in members
    assert [name for name, member in members.items() if id(member) not in listed] == []


def test_no_covered_name_is_a_refusal():
    refusals = {getattr(resolve(*entry), "__code__", None) for entry in LEFT_OUT} - {None}
    assert [e for e in COVERED if getattr(resolve(*e), "__code__", None) in refusals] == []


@pytest.mark.parametrize("module, name", LEFT_OUT)
def test_a_name_that_is_left_out_imports_and_refuses_use(module, name):
    member = resolve(module, name)
    with popxl.Ir().main_graph, pytest.raises(
        NotImplementedError, match=r"popxl_torch has no|Graphcore's SDK"
    ):
        if isinstance(member, popxl.dtype):
            popxl.constant(1.0, member)
        else:
            parameters = inspect.signature(member).parameters.values()
            member(*(None for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD))


@pytest.mark.filterwarnings("error::popxl_torch.PortabilityWarning")
def test_the_example_learns_and_is_listed_as_the_manual_shows(monkeypatch, capsys):
    monkeypatch.setenv("POPXL_TORCH_LISTING", "1")
    runpy.run_path(str(EXAMPLE))
    out, err = capsys.readouterr()
    assert out.endswith("weight: 2.00 -3.00 0.50\n")
    (shown,) = re.findall(r"```text\n(.*?)```", MANUAL, re.DOTALL)
    assert re.match(re.escape(shown).replace(re.escape("  ...\n"), r"(?:.+\n)+"), err), err


def test_the_manuals_python_runs(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    exec(code, {})
    assert capsys.readouterr().out.startswith("Runs: 1. ")


def test_the_launcher_profiles_the_example_in_fast_mode_without_the_application(tmp_path):
    env = {**os.environ, "POPXL_TORCH_DEVICE": "cpu", "PYTHONPATH": str(ROOT)}
    for name in ("podtune", "transformers", "modelling"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('imported {name}')")
    (tmp_path / "fit.py").write_text(f"import popxl_addons\n{EXAMPLE.read_text()}")
    strictly = ["-W", "error::popxl_torch.PortabilityWarning"]
    command = [sys.executable, *strictly, "-m", "popxl_torch", "--profile", "fit.py"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.endswith("weight: 2.00 -3.00 0.50\n"), done.stderr
    assert done.stderr.startswith("\npopxl_torch: profile") and "Runs: 60. " in done.stderr
    assert re.search(r"% +60 .* scaled_add$", done.stderr, re.MULTILINE)  # once for both replicas


def test_the_split_layer_has_pytorchs_output_and_gradients(capsys):
    runpy.run_path(str(ROOT / "examples" / "split_feed_forward.py"), run_name="__main__")
    errors = re.findall(r"within (\S+) of PyTorch", capsys.readouterr().out)
    assert len(errors) == 6 and max(map(float, errors)) < 1e-4
