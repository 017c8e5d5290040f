"""Create on import the modules in which the SDK keeps its ops, nearly one for each."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import FunctionType
from typing import Any, Dict, Mapping


def publish(namespace: Dict[str, Any], homes: Mapping[str, str]) -> None:
    """Make each of a module's own members importable from a submodule. Pass it `globals()`.

    `homes` lists, for a submodule, the members that are not named after it. An op's in-place form
    lies beside it. As in the SDK, a member hides a submodule of the same name as an attribute.
    """
    moved = {name: home for home, names in homes.items() for name in names.split()}
    for name, member in own_members(namespace).items():
        home = moved.get(name.rstrip("_"), name.rstrip("_"))
        path = f"{namespace['__name__']}.{home}"
        if path not in sys.modules:
            sys.modules[path] = module_from_spec(ModuleSpec(path, loader=None))
        setattr(sys.modules[path], name, member)
        namespace.setdefault(home, sys.modules[path])
        if isinstance(member, FunctionType):  # some are made by factories; graphs take their names
            member.__name__ = member.__qualname__ = name


def own_members(namespace: Mapping[str, Any]) -> Dict[str, Any]:
    """Return the public functions and classes that a module or its submodules define."""
    return {
        name: member
        for name, member in namespace.items()
        if name[0] != "_"
        and isinstance(member, (FunctionType, type))
        and member.__module__.startswith(namespace["__name__"])
    }
