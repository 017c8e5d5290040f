"""Describes the public interface as lines of text, each of which is one promise to users."""

import contextlib
import dataclasses
import inspect
import io
import json
import re

from compatibility import cases

import modelling
import podtune
import popxl_torch
from modelling import parallel
from podtune.cli import main
from popxl_torch import fast

_COMMANDS = ("finetune", "generate", "evaluate", "verify", "plan", "convert")
_PRIVATE_CONSTRUCTORS = ("Run", "Evaluation", "Model", "Result")
# The order of a config's fields is private, and a layer's optional inputs go by keyword.
_BY_KEYWORD = ("Config", ".build")


def describe(folder):
    """Return every line that holds now. That includes members which the docs leave private."""
    lines = set()
    for module in (podtune, modelling, parallel, popxl_torch, fast):
        for name in module.__all__:
            lines.update(_export(f"{module.__name__}.{name}", getattr(module, name)))
    for command in _COMMANDS:
        lines.update(_flags(command))
    return {*lines, *_attributes(), *_outputs(folder)}


def _export(path, value):
    yield path
    if inspect.isclass(value) and issubclass(value, Exception):
        yield from (
            f"{path} is a {base.__name__}"
            for base in value.__mro__[1:]
            if base not in Exception.__mro__
        )
        return
    if callable(value) and path.rpartition(".")[2] not in _PRIVATE_CONSTRUCTORS:
        yield from _parameters(path, value)
    if inspect.isclass(value):
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = {*dir(value), *(field.name for field in fields)}
        if parallel.TPModule in value.__mro__[1:]:
            yield f"{path} is a TPModule"
            names -= set(dir(parallel.TPModule)) - {"build"}
        for name in _public(names):
            yield f"{path}.{name}"
            member = getattr(value, name, None)
            if inspect.isfunction(member) or inspect.ismethod(member):
                yield from _parameters(f"{path}.{name}", member)


def _public(names):
    return [name for name in names if name[0] != "_" or name in ("__enter__", "__exit__")]


def _parameters(path, function):
    parameters = inspect.signature(function).parameters.values()
    for position, parameter in enumerate(p for p in parameters if p.name != "self"):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        line, default = f"{path}({parameter.name})", parameter.default
        yield line
        if parameter.kind != parameter.KEYWORD_ONLY and not path.endswith(_BY_KEYWORD):
            yield f"{line} is argument {position}"
        if default is not parameter.empty:
            is_plain = default is None or isinstance(default, (int, float, str)) or default == ()
            yield f"{line} = {default!r}" if is_plain else f"{line} is optional"


def _attributes():
    """Yield those that only an instance has."""
    with popxl_torch.profile() as profile:
        pass
    instances = {
        "modelling.parallel.Group": parallel.Group(2),
        "modelling.parallel.ColumnParallelLinear": parallel.ColumnParallelLinear(2, 2, 2),
        "popxl_torch.profile()": profile,
        "popxl_torch.profile().total": profile.total,
    }
    for path, instance in instances.items():
        yield from (f"{path}.{name}" for name in _public(dir(instance)))


def _printed(command, *words, **flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main([command, *words, *(f"--{name}={flags[name]}" for name in flags)]) == 0
    return output.getvalue()


def _flags(command):
    for entry in re.split(r"\n  (?=--)", _printed(command, "--help"))[1:]:
        flag, value, *words = entry.split("\n\n")[0].split()
        line = f"podtune {command} {flag}"
        yield line
        if value[0] in "{[":
            yield from (f"{line} {choice}" for choice in re.findall(r"\w+", value))
        default = re.search(r"Default: (\S+)\.$", " ".join(words))
        if default:
            yield f"{line} = {default[1]}"


def _outputs(folder):
    job = {"model": cases.write_model(cases.RUN_BASE, folder / "model"), **cases.DEVICE}
    data = {"data": cases.write_data(folder), **cases.DATA}
    commands = {
        "generate": {"prompt": "hot is", "max_new_tokens": 1},
        "evaluate": data,
        "verify": {"sequence_length": 12},
        "plan": {"output": folder / "run", **data},
    }
    for command, flags in commands.items():
        printed = json.loads(_printed(command, "--json", **job, **flags))
        yield from (f"podtune {command} --json prints {key}" for key in _keys(printed))

    yield from (f"podtune.plan().{name}" for name in _public(dir(podtune.plan(**job))))
    settings = podtune.finetune(output=folder / "run", dry_run=True, **job, **data).settings
    flags = {line.split()[2][2:] for line in _flags("finetune")}
    for name in flags.intersection(dir(settings)):
        line = f"podtune.Run.settings.{name}"
        yield line if name in (*job, *data, "output") else f"{line} = {getattr(settings, name)!r}"


def _keys(value):
    """Yield the dotted path of every key in some JSON."""
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from (f"{key}.{inner}" for inner in _keys(item))
