"""Runs a program on this runtime, even where the Poplar SDK is installed."""

import os
import runpy
import sys
from typing import List

from . import _API_FOLDER

_USAGE = "usage: python -m popxl_torch (SCRIPT | -m MODULE) [ARGS ...]"


def main(arguments: List[str]) -> int:
    if arguments[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\n\n{__doc__}")
        return 0
    is_module = arguments[:1] == ["-m"]
    command = arguments[1:] if is_module else arguments
    if not command or not (is_module or os.path.exists(command[0])):
        cause = f"There is no script {command[0]!r}." if command else "Name a program to run."
        print(f"{cause}\n{_USAGE}", file=sys.stderr)
        return 2

    sys.argv = command
    if not is_module:  # as under `python SCRIPT`, its neighbours can be imported
        sys.path.insert(0, os.path.dirname(os.path.realpath(command[0])))
    sys.path.insert(0, _API_FOLDER)
    # Processes that the program starts must make the same choice.
    inherited = filter(None, [_API_FOLDER, os.environ.get("PYTHONPATH")])
    os.environ["PYTHONPATH"] = os.pathsep.join(inherited)
    if is_module:
        runpy.run_module(command[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(command[0], run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
