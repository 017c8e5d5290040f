"""Loads a random float16 checkpoint of GPT-J 6B's shape, and generates from it."""

import argparse
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Dict, Tuple

from .harness import memory_gib
from .models import write_random_model

GPTJ_6B = {
    "model_type": "gptj",
    "vocab_size": 50400,
    "n_positions": 2048,
    "n_embd": 4096,
    "n_layer": 28,
    "n_head": 16,
    "rotary_dim": 64,
}
BOUNDS_GIB = {"none": 14, "int4": 6}
_NEW_TOKENS = 8
_SAMPLING_SECONDS = 0.01


def main() -> None:
    from podtune.device import scratch_root

    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--tp", type=int, default=4)
    parser.add_argument("--quantize", choices=list(BOUNDS_GIB), default="none")
    parser.add_argument("--layers", type=int, default=GPTJ_6B["n_layer"])
    parser.add_argument("--scratch_dir", help="A folder on a disk with 12 GiB free.")
    options = parser.parse_args()
    root = scratch_root(options.scratch_dir)
    root.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix="loading-", dir=root))
    try:
        write_random_model(scratch / "model", {**GPTJ_6B, "n_layer": options.layers})
        size = sum(map(_evict, (scratch / "model").iterdir())) / 2**30
        seconds, peak = _measure(scratch / "model", options.tp, options.quantize)
    finally:
        shutil.rmtree(scratch)

    print("| Files, GiB | tp | Load, s | Prompt, s | Seconds a token | Peak anonymous GiB |")
    print("|---" * 6 + "|")
    times = "{load:.1f} | {prompt:.1f} | {token:.2f}".format(**seconds)
    print(f"| {size:.2f} | {options.tp} | {times} | {peak:.2f} |")
    if peak >= BOUNDS_GIB[options.quantize]:
        sys.exit(f"The peak is above the bound of {BOUNDS_GIB[options.quantize]} GiB.")


def _evict(path: Path) -> int:
    """Takes a file out of the page cache, so that loading reads the disk. Returns its size."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path.stat().st_size


def _measure(model: Path, tp: int, quantize: str) -> Tuple[Dict[str, float], float]:
    """In a fresh process. Linux keeps no peak of anonymous memory, so it is sampled."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pid = pool.submit(os.getpid).result()
        work, peak = pool.submit(_load_and_generate, str(model), tp, quantize), 0.0
        while not work.done():
            peak = max(peak, memory_gib(pid, "RssAnon"))
            time.sleep(_SAMPLING_SECONDS)
        return work.result(), peak


def _load_and_generate(folder: str, tp: int, quantize: str) -> Dict[str, float]:
    from podtune import load

    def seconds_for(tokens: int) -> float:
        start = time.perf_counter()
        model.generate("Tell me", min_new_tokens=tokens, max_new_tokens=tokens)
        return time.perf_counter() - start

    weights = {"precision": "float16"} if quantize == "none" else {"quantize": quantize}
    start = time.perf_counter()
    with load(folder, device="cpu", tp=tp, offload="none", **weights) as model:
        loading = time.perf_counter() - start
        seconds_for(2)  # warm-up
        prompt = seconds_for(1)
        token = (seconds_for(1 + _NEW_TOKENS) - prompt) / _NEW_TOKENS
    return {"load": loading, "prompt": prompt, "token": token}


if __name__ == "__main__":
    main()
