"""Checks that time and memory grow no faster than the layers, the prompts and the steps."""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Callable, Tuple

import podtune

from .harness import memory_gib
from .models import random_neox

FACTOR = 10
_WIDTH, _VOCABULARY = 256, 512
_PRELOADED = ["podtune.training.loop", "podtune.generation.model", "matplotlib.figure"]


def _train(model: str, steps: int, scratch: Path) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        data = Path(folder, "numbers.txt")
        data.write_text(" ".join(map(str, range(2000))))
        job = {"model": model, "data": data, "output": Path(folder, "run"), "scratch_dir": folder}
        podtune.finetune(**job, device="cpu", steps=steps, batch_size=1, sequence_length=64)


def _generate(model: str, prompts: int, scratch: Path) -> None:
    with podtune.load(model, device="cpu", min_new_tokens=16, max_new_tokens=16) as loaded:
        loaded.generate([f"Prompt number {n:06}" for n in range(prompts)])


#: The job, and its layers and its steps or prompts at each of the two sizes.
CASES = {
    "Layers, fine-tuning": (_train, (3, 3), (3 * FACTOR, 3)),
    "Layers, generating": (_generate, (3, 8), (3 * FACTOR, 8)),
    "Prompts": (_generate, (2, 48), (2, 48 * FACTOR)),
    "Steps": (_train, (2, 20), (2, 20 * FACTOR)),
}


def _measure(
    job: Callable[[str, int, Path], None], small: str, model: str, count: int, scratch: Path
) -> Tuple[float, float]:
    """The seconds of a whole call, and the MiB by which the process grew after its imports."""
    before = memory_gib(os.getpid(), "VmRSS")
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        job(small, 1, scratch)  # warm-up
        start = time.perf_counter()
        job(model, count, scratch)
    return time.perf_counter() - start, 1024 * (memory_gib(os.getpid(), "VmHWM") - before)


def main() -> None:
    argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__).parse_args()
    context = multiprocessing.get_context("forkserver")  # Fresh processes that import only once.
    context.set_forkserver_preload(_PRELOADED)
    print(f"| {FACTOR} times the | Seconds | Growth | MiB | Growth | At most {FACTOR} |")
    print("|---" * 6 + "|", flush=True)
    missed = []
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        small = random_neox(scratch, 1, _WIDTH, _VOCABULARY)
        for name, (job, *sizes) in CASES.items():
            found = []
            for layers, count in sizes:
                model = random_neox(scratch, layers, _WIDTH, _VOCABULARY)
                with ProcessPoolExecutor(1, context) as pool:
                    found.append(pool.submit(_measure, job, small, model, count, scratch).result())
            held = all(large <= FACTOR * little for little, large in zip(*found))
            cells = " | ".join(f"{a:.1f} to {b:.1f} | {b / a:.1f}" for a, b in zip(*found))
            print(f"| {name} | {cells} | {'held' if held else 'missed'} |", flush=True)
            missed += [] if held else [name]
    if missed:
        sys.exit(f"These grew faster than the work: {'; '.join(missed)}.")


if __name__ == "__main__":
    main()
