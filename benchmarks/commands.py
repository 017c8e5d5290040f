"""Whole commands, from starting Python to its exit."""

import csv
import json
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any, Callable, Dict, List, Mapping, Sequence

from .harness import Measurement
from .rows import (
    EAGER,
    GPT2,
    GPT_NEO,
    OURS,
    Agreement,
    Row,
    Setup,
    Target,
    Unavailable,
    close_losses,
    ready,
)

_FORMATS = {"prompt_format": "{mr} =>", "completion_format": " {ref}"}
_SAMPLE = 32  # Records on which the two saved models are compared.
_TOLERANCE = 0.1  # They met the examples in different orders.


def first_token(setup: Setup) -> Row:
    flags = {"model": setup.pretrained(GPT2), "device": setup.device, "prompt": "Once upon a time"}
    flags.update(precision="float32")
    commands = {
        EAGER: _command("benchmarks.peers.first_token_script", **flags),
        OURS: _command("podtune", "generate", "--json", max_new_tokens=1, **flags),
    }
    entries = {name: ready(partial(_generating, each)) for name, each in commands.items()}

    def check(found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
        expected = next(iter(found.values())).last_result
        return {
            name: Agreement(own.last_result == expected, f"token {own.last_result[0]}")
            for name, own in found.items()
        }

    return Row("From the command to the first token, GPT-2", entries, [Target(EAGER, 1)], check, 3)


def epoch(setup: Setup) -> Row:
    import podtune

    folder = setup.scratch / "epoch"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    records = _read(setup.data)
    chosen = random.Random(0).sample(records, max(1, round(setup.fraction * len(records))))
    data, sample = _write(folder / "data.csv", chosen), _write(folder / "few.csv", chosen[:_SAMPLE])
    single = _write(folder / "one.csv", chosen[:1])
    shared: Dict[str, Any] = {"model": setup.pretrained(GPT_NEO), "device": setup.device}
    shared.update(precision=setup.fastest_precision, learning_rate=5e-5, **_FORMATS)
    own = {**shared, "epochs": 1, "batch_size": setup.batch[0], "sequence_length": setup.batch[1]}
    updates = podtune.finetune(
        data=data, output=folder / "plan", scratch_dir=folder, dry_run=True, **own
    ).steps

    script = partial(_command, "benchmarks.peers.epoch_script", output=folder / "peer/model")
    # The scratch folder goes with each run, so that podtune never finds its tokens cached.
    places = {"output": folder / "own/run", "scratch_dir": folder / "own/scratch"}
    finetune = partial(_command, "podtune", "finetune", **places, **own)
    theirs = script(data=single, updates=1, **shared), script(data=data, updates=updates, **shared)
    entries = {
        EAGER: ready(partial(_training, folder / "peer", *theirs)),
        OURS: ready(partial(_training, folder / "own", finetune(data=single), finetune(data=data))),
    }

    def check(found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
        saved = {EAGER: folder / "peer/model", OURS: folder / "own/run/model"}
        loss = partial(podtune.evaluate, data=sample, scratch_dir=folder, **_FORMATS)
        return close_losses({name: [loss(model=saved[name]).loss] for name in found}, _TOLERANCE)

    title = (
        f"One epoch of {len(chosen):,} of {len(records):,} examples in {updates} updates, "
        f"GPT-Neo 125M, {setup.fastest_precision}"
    )
    return Row(title, entries, [Target(EAGER, 2)], check, rounds=1)


def _read(path: Any) -> List[Dict[str, str]]:
    if path is None:
        raise Unavailable("it needs --data, a CSV file with the columns mr and ref")
    with open(path, newline="", encoding="utf-8-sig") as file:
        records = list(csv.DictReader(file))
    if not records or not {"mr", "ref"} <= set(records[0]):
        raise Unavailable(f"{path} has no records with the columns mr and ref")
    return records


def _write(path: Path, records: Sequence[Mapping[str, str]]) -> str:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("mr", "ref"), *((r["mr"], r["ref"]) for r in records)])
    return str(path)


def _command(*words: str, **flags: Any) -> List[str]:
    return [sys.executable, "-m", *words, *(f"--{name}={value}" for name, value in flags.items())]


def _output(command: List[str]) -> str:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout


def _generating(command: List[str]) -> Callable[[], List[int]]:
    return lambda: json.loads(_output(command))["token_ids"]


def _training(folder: Path, warm_up: List[str], command: List[str]) -> Callable[[], None]:
    """A whole epoch is too long for a warm-up, so the first call trains on one example."""
    first = [warm_up]

    def train() -> None:
        shutil.rmtree(folder, ignore_errors=True)
        _output(first.pop() if first else command)

    return train
