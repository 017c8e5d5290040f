"""Runs a command for each line of its input, in a fork, so that PyTorch is imported only once.

A line holds the arguments and any signal with its moment. The answer holds the fork's status, and
how many moments of each kind it passed.
"""

import collections
import json
import os
import signal
import sys
import traceback

import torch

from podtune.cli import main
from podtune.programs.training import TrainingProgram
from podtune.training import state

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
torch.set_num_threads(1)  # A fork inherits no threads.


def run(arguments, fatal_moment=None, number=None):
    """A moment is a file operation within a save, best/ or the export, or a run of the program."""
    passed, within = collections.Counter(), []

    def pass_moment(kind):
        passed[kind] += 1
        if [kind, passed[kind]] == fatal_moment:
            os.kill(os.getpid(), number)

    def audit(event, _):
        if within and event != "os.kill" and event.startswith(("open", "os.")):
            pass_moment(within[-1])

    def write_on_first(program, cluster, kinds, write, original=state.write_on_first):
        is_best = "export_best" in write.__qualname__
        within.append("save" if len(kinds) > 1 else "best" if is_best else "export")
        original(program, cluster, kinds, write)
        within.pop()

    def run_program(*arguments, original=TrainingProgram._run):
        pass_moment("step")
        return original(*arguments)

    def take_step(*arguments, original=TrainingProgram.step):
        passed["update"] += 1
        return original(*arguments)

    TrainingProgram.step = take_step
    state.write_on_first, TrainingProgram._run = write_on_first, run_program
    sys.addaudithook(audit)
    return main(arguments), passed


def serve():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    main(json.loads(input())[0])  # Whatever is imported late is imported now.
    print(json.dumps([0, {}]), file=answers)
    for line in sys.stdin:
        child = os.fork()
        if child == 0:
            try:
                print(json.dumps(run(*json.loads(line))), file=answers)
            except BaseException:
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        if status:
            print(json.dumps([-os.WTERMSIG(status) or 1, {}]), file=answers)


if __name__ == "__main__":
    serve()
