"""`python cluster_stand_ins.py NAME FLAGS` is `podtune generate FLAGS`, with NAME as its body."""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

import podtune
from podtune import cli
from podtune.commands import COMMANDS
from podtune.distributed import cluster, worker
from podtune.errors import Interrupted


def _caught(function):
    try:
        return function()
    except (podtune.InputError, podtune.RunError, OSError) as error:
        return f"{type(error).__name__}: {error}"


def _fail(error):
    raise error


def _announce(job):
    pids = job.gather(os.getpid())
    if job.is_first:
        print(json.dumps(pids), flush=True)


def operations(settings):
    """Prints what each process saw of every operation, then refuses its input."""
    import torch

    job = cluster.join(settings.layout)
    tensors = [
        torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).T,
        torch.tensor(7),
        torch.ones(0),
    ]
    shared = [job.share(tensor if job.is_first else None) for tensor in tensors]
    seen = {
        "place": [job.index, job.count, job.local_count, job.is_first, torch.get_num_threads()],
        "idempotent": cluster.join(settings.layout) is job,
        "gathered": job.gather({"é\udcff": "x" * 3 * job.index}),
        "input": job.on_first(sys.stdin.read),
        "own": job.on_all(lambda: job.index),
        "shared": [[tensor.tolist(), str(tensor.dtype)] for tensor in shared],
        "errors": [
            _caught(lambda: job.on_first(lambda: _fail(OSError(28, "Full")))),
            _caught(lambda: job.on_all(lambda: job.index and _fail(podtune.InputError("Bad.")))),
            _caught(lambda: job.on_all(lambda: _fail(podtune.RunError("Broke.")))),
            _caught(lambda: job.require_same({"--seed": job.index, "--tp": 2})),
            _caught(lambda: job.require_same({"--tp": 2})),
        ],
    }
    everything = job.gather(seen)
    if job.is_first:
        print(json.dumps(everything))
    raise podtune.InputError("Bad [red]input.")


def collectives(settings):
    """Reduces for ever, as the engine does."""
    import torch

    _announce(cluster.join(settings.layout))
    while True:
        torch.distributed.all_reduce(torch.zeros(1))
        time.sleep(0.05)


def sleeping(settings):
    _announce(cluster.join(settings.layout))
    time.sleep(600)


def saving(settings):
    """After a signal, the first process saves until the file that `--prompt` names exists."""
    job = cluster.join(settings.layout)
    received = []
    for number in worker.SIGNALS:
        signal.signal(number, lambda number, _: received.append(number))
    _announce(job)
    while not all(job.gather(received)):
        time.sleep(0.05)
    if job.is_first:
        print("saving", flush=True)
    while not job.on_first(Path(settings.prompt).exists):
        time.sleep(0.05)
    everything = job.gather(received)
    if job.is_first:
        print(json.dumps(everything), flush=True)
    raise Interrupted(received[0])


def sampling(settings):
    """Samples through the Python interface, with unlike global generators on each process."""
    import random

    import numpy as np
    import torch

    job = cluster.join(settings.layout)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(job.index)
    with podtune.load(settings.model, tp=settings.tp, precision="float32") as model:
        results = model.generate(list("abcdefgh"), temperature=50, max_new_tokens=50)
        seen = {"tokens": [result.token_ids for result in results]}
        seen["prompts"] = _caught(lambda: model.generate(str(job.index)))
    other = settings.prompt if job.index else settings.model
    seen["weights"] = _caught(lambda: podtune.load(other, tp=settings.tp))
    seen["flags"] = _caught(lambda: podtune.load(settings.model, tp=settings.tp, top_k=job.index))
    everything = job.gather(seen)
    if job.is_first:
        print(json.dumps(everything))


if __name__ == "__main__":
    COMMANDS["generate"] = replace(COMMANDS["generate"], run=f"cluster_stand_ins.{sys.argv[1]}")
    sys.exit(cli.main(["generate", "--model", "tiny", "--device", "cpu", *sys.argv[2:]]))
