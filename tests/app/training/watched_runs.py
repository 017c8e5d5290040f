"""Stopping a run at a chosen step, and reading what it left."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest

import podtune
from podtune.errors import Interrupted
from podtune.programs.training import TrainingProgram


@contextmanager
def during_steps(action):
    step = TrainingProgram.step

    def watched(self, batch, number, *others):
        return action(number, batch) or step(self, batch, number, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingProgram, "step", watched)
        yield


def signalled(at, *signals):
    def send(number, _):
        for each in signals if number == at else ():
            signal.raise_signal(each)

    return during_steps(send)


def stop(settings, at):
    with signalled(at, signal.SIGTERM), pytest.raises(Interrupted):
        podtune.finetune(**settings)


def metrics(run="run"):
    lines = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [{**line, "tokens_per_second": 0} for line in lines]


def checkpoints(run="run"):
    return sorted(os.listdir(Path(run, "checkpoints")))


def snapshot(run="run"):
    return {str(path): path.is_file() and path.read_bytes() for path in Path(run).rglob("*")}


def flags(settings):
    return ["finetune", *(f"--{name}={value}" for name, value in settings.items())]
