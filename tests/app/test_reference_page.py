"""docs/reference.md says what the code does. Run this file to print the page's tables of flags."""

import json
import re
from dataclasses import fields
from pathlib import Path

import podtune
from podtune.commands import COMMANDS
from podtune.settings.declared import GROUPS
from podtune.usage import explain

PAGE = Path(__file__).resolve().parents[2] / "docs/reference.md"


def flag_tables():
    rows = {title: {} for title in GROUPS}
    for name, command in COMMANDS.items():
        for setting in fields(command.settings):
            flag = f"--{setting.name} {setting.metadata['kind'].metavar}".replace("|", "\\|")
            meaning = re.sub(r"'.*'(?=\.$)|--\w+", r"`\g<0>`", explain(setting))
            rows[setting.metadata["group"]].setdefault((flag, meaning), []).append(name)
    lines = []
    for title, members in rows.items():
        lines += [f"### {title}", "", "| Flag | Commands | Meaning |", "|---|---|---|"]
        for (flag, meaning), names in members.items():
            commands = "all" if set(names) == set(COMMANDS) - {"compare"} else ", ".join(names)
            lines.append(f"| `{flag}` | {commands} | {meaning} |")
        lines.append("")
    return "\n".join(lines)


def listed(heading):
    """The names in the first column of the table under a heading."""
    section = PAGE.read_text().split(f"# {heading}\n")[1].split("\n#")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return {name for cell in cells for name in re.findall("`(.*?)`", cell)}


def test_the_flags_are_those_of_the_settings():
    assert flag_tables() + "\n## " in PAGE.read_text(), f"Paste in what `python {__file__}` prints."


def test_the_commands_and_presets_are_those_that_exist():
    assert listed("Commands") == {f"podtune {name}" for name in COMMANDS}
    assert listed("Presets") == {path.stem for path in PAGE.parents[1].glob("config/*.yaml")}


def test_the_outputs_are_those_that_the_commands_give(tmp_path):
    everything = {"lora_rank": 1, "eval_fraction": 0.2, "tensorboard": True}
    podtune.finetune("tiny", output=tmp_path, steps=1, tp=1, **everything)
    paths = {path.name + "/" * path.is_dir() for path in tmp_path.iterdir()}
    assert {name.replace("step-N/", "") for name in listed("A run's folder")} == paths
    assert listed("`metrics.jsonl`") == set(json.loads((tmp_path / "metrics.jsonl").read_text()))
    assert listed("`evaluate --json`") == {field.name for field in fields(podtune.Evaluation)}
    assert listed("`generate --json`") == {field.name for field in fields(podtune.Result)}


if __name__ == "__main__":
    print(flag_tables())
