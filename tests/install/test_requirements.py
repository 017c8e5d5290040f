"""The pins agree with pyproject.toml, and leave no test without its library."""

import re
from itertools import chain
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

CHECKOUT = Path(__file__).resolve().parents[2]


def read_pins():
    text = "".join(file.read_text() for file in CHECKOUT.glob("requirements*.txt"))
    pins = re.findall(r"^([\w.-]+)(?:\[.*\])?==(\S+)", text, re.MULTILINE)
    return {canonicalize_name(name): version for name, version in pins}


def test_every_dependency_and_extra_is_pinned_within_its_range():
    pins = read_pins()
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    lines = chain(project["dependencies"], *project["optional-dependencies"].values())
    for requirement in map(Requirement, lines):
        if not requirement.marker or requirement.marker.evaluate():  # The pins are for this Python.
            assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_every_library_whose_absence_skips_a_test_is_pinned():
    text = "".join(file.read_text("utf-8") for file in (CHECKOUT / "tests").rglob("*.py"))
    libraries = set(map(canonicalize_name, re.findall(r'importorskip\("(\w+)', text)))
    assert libraries
    assert libraries <= read_pins().keys()
