import inspect
import re
import typing
from dataclasses import fields
from pathlib import Path

import pytest

import podtune
from podtune import settings
from podtune.cli import main
from podtune.settings import keywords

ROOT = Path(__file__).resolve().parents[2]
NOT_KEYWORDS = {"json", "prompt", "prompts"}


def flattened(annotation):
    parts = typing.get_args(annotation)
    return {each for part in parts for each in flattened(part)} if parts else {annotation}


@pytest.mark.parametrize("name", ["Finetune", "Evaluate", "Load", "Plan", "Verify", "Convert"])
def test_the_typed_keywords_are_the_settings(name):
    declared = fields(getattr(settings, f"{name.replace('Load', 'Generate')}Settings"))
    absent = NOT_KEYWORDS | ({"model", "encoding", "prompt_format"} if name == "Load" else set())
    typed = getattr(keywords, f"{name}Keywords").__annotations__
    assert set(typed) == {setting.name for setting in declared} - absent
    for setting in (setting for setting in declared if setting.name in typed):
        kind, allowed = setting.metadata["kind"], flattened(typed[setting.name])
        choices = set(kind.metavar[1:-1].split(",")) if "{" in kind.metavar else {kind.type}
        assert choices <= allowed and all(kind.allows(x) for x in allowed if isinstance(x, str))
        assert (type(None) in allowed) == (type(None) in flattened(setting.type)), setting.name


def test_every_public_name_and_field_is_documented():
    documented = set(re.findall(r"\w+", (ROOT / "docs/python.md").read_text()))
    assert documented >= set(podtune.__all__)
    for name in set(podtune.__all__) - {"__version__"}:
        assert inspect.getdoc(getattr(podtune, name))
    for result in (podtune.Run, podtune.Evaluation, podtune.Result):
        assert documented >= {field.name for field in fields(result)}


@pytest.mark.parametrize("name", ["finetune", "evaluate", "load", "plan", "verify", "convert"])
def test_a_function_raises_where_its_command_would_exit(name):
    with pytest.raises(podtune.InputError, match="Did you mean revision"):
        getattr(podtune, name)(model="tiny", revison="main")


def test_only_the_public_names_are_listed():
    assert {name for name in dir(podtune) if name[0] != "_"} == set(podtune.__all__) - {
        "__version__"
    }


def documented_fields(command):
    page = (ROOT / "docs/reference.md").read_text()
    section = page.split(f"# `{command} --json`\n")[1].split("\n#")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall("`(.*?)`", cell)}


def test_plan_convert_and_verify_return_their_results_and_print_none(tmp_path, capsys):
    plan = podtune.plan("tiny", tp=4)
    assert plan.tensor_parallel_groups == [[0, 1, 2, 3]]
    assert set(vars(plan)) == documented_fields("plan")
    folder = podtune.convert(model="tiny", output=tmp_path / "copy")
    report = podtune.verify(model=folder, tp=2, precision="float32", sequence_length=8)
    assert report.passed
    assert set(vars(report)) == documented_fields("verify")
    assert capsys.readouterr().out == ""


def test_only_a_jobs_first_process_converts_and_prints_a_plan(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["convert", "--model", "tiny", "--output", str(tmp_path / "copy")]) == 0
    assert main(["plan", "--model", "tiny"]) == 0
    assert not podtune.convert(model="tiny", output=tmp_path / "copy").exists()
    assert capsys.readouterr().out == ""
