"""Runs a PopXL program on PyTorch, even where the Poplar SDK is installed.

options:
  --listing  print each Ir when its Session is made
  --profile  at the end, print time and memory by graph, by op and by line

Programs run in strict mode, which refuses what the SDK refuses. For fast mode, set
POPXL_TORCH_DEVICE to cpu, cuda or cuda:N.
"""

import importlib.util
import os
import runpy
import sys
from typing import List

from . import _environment

_USAGE = "usage: python -m popxl_torch [--listing] [--profile] (SCRIPT | -m MODULE) [ARGS ...]"
_OPTIONS = {"--listing": _environment.LISTING, "--profile": _environment.PROFILE}


def main(arguments: List[str]) -> int:
    while arguments and arguments[0] in _OPTIONS:
        os.environ[_OPTIONS[arguments.pop(0)]] = "1"
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\n{__doc__}", end="")
        return 0
    is_module = arguments[:1] == ["-m"]
    command = arguments[1:] if is_module else arguments
    if not command:
        return _refuse(f"Name a program to run.\n{_USAGE}")
    program = command[0]
    if not is_module and not os.path.exists(program):
        kind = "option" if program.startswith("-") else "script"
        return _refuse(f"There is no {kind} {program!r}.\n{_USAGE}")

    # As under Python itself, the script's folder or else the working one is searched first.
    first = [] if getattr(sys.flags, "safe_path", sys.flags.isolated) else [sys.path.pop(0)]
    if first and not is_module:
        first = [os.path.dirname(os.path.realpath(program))]
    try:
        _environment.take_over()
    except _environment.SettingError as error:
        return _refuse(str(error))
    sys.path[:0] = first
    sys.argv = command
    if not is_module:
        runpy.run_path(program, run_name="__main__")
    elif _is_module(program):
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        return _refuse(f"There is no module {program!r}.\n{_USAGE}")
    return 0


def _is_module(name: str) -> bool:
    """Anything else that is wrong with it is left for Python to report."""
    first = name.partition(".")[0]
    return bool(first) and not name.endswith(".py") and importlib.util.find_spec(first) is not None


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
