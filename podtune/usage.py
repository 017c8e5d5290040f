"""Parse a command's flags, and write its `--help`."""

import argparse
from dataclasses import Field, fields
from typing import Any, Dict, List, Optional

from podtune.commands import COMMANDS
from podtune.console import warn
from podtune.errors import InputError
from podtune.settings import suggest
from podtune.settings.declared import GROUPS
from podtune.settings.kinds import CHOICES, FORMAT, NAME, STOPS, TEXT, Kind

_BOOLEANS = ("true", "false")
_SINGLE_INPUTS = {
    "prompt": "For several, give --prompts FILE.",
    "config": "Put all the settings in one file.",
}


def parse_flags(command: str, words: List[str]) -> Optional[Dict[str, Any]]:
    """Return the flags' values as text, for the settings to convert, or None for `--help`.

    argparse would take a value that begins with a dash for a flag, and a prompt may be any text.
    """
    kinds: Dict[str, Kind] = {"--config": NAME}
    kinds.update({f"--{s.name}": s.metadata["kind"] for s in fields(COMMANDS[command].settings)})
    known, positional = ["--help", *kinds], COMMANDS[command].positional
    pairs: List[List[str]] = []  # Each flag, and its value if it has one.
    for word in words:
        name, equals, value = word.partition("=")
        flag = "--help" if word == "-h" else name[:2] + name[2:].replace("-", "_")
        waiting = kinds.get(pairs[-1][0]) if pairs and len(pairs[-1]) == 1 else None
        if positional and waiting and waiting.type is bool and word.lower() not in _BOOLEANS:
            waiting = None
        if flag in known:
            pairs.append([flag, value] if equals else [flag])
        elif waiting and (waiting in (TEXT, FORMAT, STOPS) or not word.startswith("--")):
            pairs[-1].append(word)
        elif word.startswith("-"):
            raise _unknown(command, name, flag, known)
        elif positional:
            pairs.append([f"--{positional}", word])
        else:
            raise InputError(
                f"{word!r} belongs to no flag. Put a flag before it, or put quotes around a glob "
                "or text that has spaces."
            )
    if any(flag == "--help" for flag, *_ in pairs):
        return None
    flags: Dict[str, Any] = {}
    for flag, *values in pairs:
        kind, name = kinds[flag], flag[2:]
        if not values and kind.type is not bool:
            raise InputError(f"{flag} needs a value: {kind.description}.")
        if name in _SINGLE_INPUTS and name in flags:
            advice = _SINGLE_INPUTS[name]
            warn(f"Only the last {flag} counts, so {flags[name]!r} is left out. {advice}")
        flags[name] = [*flags.get(name, []), *values] if kind.many else (*values, "true")[0]
    for name, value in flags.items():
        if kinds[f"--{name}"] is CHOICES and len(value) == 1:  # Alone, it is split at commas.
            [flags[name]] = value
    return flags


def _unknown(command: str, typed: str, flag: str, known: List[str]) -> InputError:
    takers = [
        name
        for name, each in COMMANDS.items()
        if any(flag == f"--{setting.name}" for setting in fields(each.settings))
    ]
    if takers:
        return InputError(
            f"{command} does not take {typed}, which is for {', '.join(takers)}. "
            f"`podtune {command} --help` lists its own flags."
        )
    return InputError(f"There is no flag {typed}. {suggest(flag, known, command)}")


def overview() -> str:
    lines = [
        "usage: podtune COMMAND [FLAGS]\n",
        "Fine-tune and run GPT-J-class language models with tensor parallelism.\n",
        *(f"  {name:8}  {command.summary}" for name, command in COMMANDS.items()),
        "\n`podtune COMMAND --help` has examples and flags. For a trial that needs no network:\n",
        "  podtune finetune --config tiny",
    ]
    return "\n".join(lines)


def help_on(name: str) -> str:
    command = COMMANDS[name]
    examples = [
        f"  # {purpose}\n  podtune {name} " + flags.replace("\n", " \\\n    ")
        for purpose, flags in command.examples
    ]
    operands = f"{command.positional.upper()}... " if command.positional else ""
    parser = argparse.ArgumentParser(
        usage=f"podtune {name} {operands}[FLAGS]",
        description="\n".join([command.summary, "\nExamples:", *examples]),
        epilog=command.footnote,
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, 2, 30),
    )
    parser.add_argument(
        "--config", metavar="NAME_OR_FILE", help="A preset, or YAML whose keys are these flags."
    )
    for title, members in _grouped(command.settings).items():
        group = parser.add_argument_group(title)
        for setting in members:
            kind = setting.metadata["kind"]
            metavar = f"[{kind.metavar}]" if kind.type is bool else kind.metavar
            group.add_argument(f"--{setting.name}", metavar=metavar, help=explain(setting))
    return parser.format_help()


def _grouped(settings_class: type) -> Dict[str, List["Field[Any]"]]:
    groups: Dict[str, List[Field[Any]]] = {title: [] for title in GROUPS}
    for setting in fields(settings_class):
        groups[setting.metadata["group"]].append(setting)
    return {title: members for title, members in groups.items() if members}


def explain(setting: "Field[Any]") -> str:
    """Return a flag's help, with its default."""
    text, default = setting.metadata["help"], setting.default
    if default in (None, ()) or default is False:
        return text
    spelt = f"{default:g}" if isinstance(default, float) else str(default).lower()
    return f"{text} Default: {spelt}."
