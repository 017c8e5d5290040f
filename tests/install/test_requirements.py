from pathlib import Path

import tomllib
from packaging.requirements import Requirement

CHECKOUT = Path(__file__).resolve().parents[2]


def test_every_dependency_is_pinned_within_its_range():
    lines = (CHECKOUT / "requirements.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        if not requirement.marker or requirement.marker.evaluate():  # The pins are for this Python.
            assert pins[requirement.name] in requirement.specifier, requirement
