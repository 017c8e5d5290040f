"""Finds what the application asks of the SDK's packages.

A use is a dotted name such as `popxl.ops.gather`, a member such as `Tensor.reshape`, or either with
a keyword, as in `popxl.ops.gather(zero_OOR=)`. Each maps to a place in the source that makes it.
"""

import ast
import enum
import functools
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

PACKAGES = ("popxl", "popxl_addons", "popart", "popdist")


def listed():
    """The uses that sdk_names.txt allows."""
    lines = Path(__file__).with_name("sdk_names.txt").read_text().splitlines()
    entries = [line.split() for line in lines if line and not line.startswith("#")]
    return {use for name, *keywords in entries for use in _with_keywords(name, keywords)}


def unlisted(uses):
    allowed = listed()
    return {
        use: place
        for use, place in uses.items()
        if not {use, f"{use.partition('(')[0]}(**=)"} & allowed
    }


def named_in(files):
    """Everything that is reached from an import, on any branch."""
    uses = {}
    for file in files:
        nodes = list(ast.walk(_parsed(str(file))))
        imported = {}
        for node in nodes:
            for alias, bound, name in _imports(node):
                imported[alias] = bound
                uses[name] = f"{file}:{node.lineno}"
        for node in nodes:
            is_call = isinstance(node, ast.Call)
            name = _dotted(node.func if is_call else node, imported)
            for use in _with_keywords(name, _keywords(node) if is_call else ()) if name else ():
                uses[use] = f"{file}:{node.lineno}"
    return uses


@contextmanager
def members_used_by(files):
    """Watches the members of the SDK's objects, whose classes the source alone does not tell."""
    files, uses = set(map(str, files)), {}
    classes = _sdk_classes()

    def note(instance, name, frame):
        if frame.f_code.co_filename not in files or name.startswith("__"):
            return
        kind = type(instance)
        owner = next((each for each in kind.__mro__ if name in vars(each)), kind)
        if owner in classes:
            keywords = _keywords_at(frame.f_code.co_filename, frame.f_lineno, name)
            for use in _with_keywords(f"{owner.__name__}.{name}", keywords):
                uses[use] = f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def watching(original):
        def watched(instance, name, *value):
            result = original(instance, name, *value)
            note(instance, name, sys._getframe(1))
            return result

        return watched

    hooks = ("__getattribute__", "__setattr__")
    originals = [(kind, hook, getattr(kind, hook)) for kind in classes for hook in hooks]
    with ExitStack() as stack:
        for kind, hook, original in originals:
            stack.enter_context(mock.patch.object(kind, hook, watching(original)))
        yield uses


def _sdk_classes():
    modules = [module for name, module in sys.modules.items() if name.split(".")[0] in PACKAGES]
    return {
        value
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type)
        and value.__module__.split(".")[0] in (*PACKAGES, "popxl_torch")
        and not issubclass(value, (enum.Enum, type))
    }


def _imports(node):
    """The local name, what it stands for, and what is imported."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            root = alias.name.split(".")[0]
            if root in PACKAGES:
                yield alias.asname or root, alias.name if alias.asname else root, alias.name
    elif isinstance(node, ast.ImportFrom) and not node.level:
        for alias in node.names if node.module.split(".")[0] in PACKAGES else ():
            name = f"{node.module}.{alias.name}"
            yield alias.asname or alias.name, name, name


def _dotted(node, imported):
    if isinstance(node, ast.Name):
        return imported.get(node.id)
    parent = isinstance(node, ast.Attribute) and _dotted(node.value, imported)
    return parent and f"{parent}.{node.attr}"


def _keywords(call):
    return [keyword.arg for keyword in call.keywords if keyword.arg]


def _with_keywords(name, keywords):
    return [name, *(f"{name}({keyword}=)" for keyword in keywords)]


@functools.lru_cache(maxsize=None)
def _keywords_at(file, line, method):
    calls = (node for node in ast.walk(_parsed(file)) if isinstance(node, ast.Call))
    return [
        keyword
        for call in calls
        if getattr(call.func, "attr", None) == method and call.func.end_lineno == line
        for keyword in _keywords(call)
    ]


@functools.lru_cache(maxsize=None)
def _parsed(file):
    return ast.parse(Path(file).read_text())
