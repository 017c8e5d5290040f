"""Prepares random data of several sizes: first afresh, then from the cache."""

import argparse
import csv
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Iterator, List, Tuple

import numpy as np

from .harness import memory_gib

_SEQUENCE_LENGTH = 512
_SAMPLED_PAIRS = 8000


def main() -> None:
    from podtune.device import scratch_root
    from podtune.model_files.source import open_model

    parser = argparse.ArgumentParser(prog="python -m benchmarks.preparing", description=__doc__)
    parser.add_argument("--model", default="EleutherAI/gpt-neo-125m", help="For its tokenizer.")
    parser.add_argument("--megabytes", nargs="+", type=float, default=[20, 200])
    parser.add_argument("--format", nargs="+", choices=["jsonl", "csv", "txt"], default=["jsonl"])
    parser.add_argument("--scratch_dir", help="A folder with room for the data twice over.")
    options = parser.parse_args()
    tokenizer = open_model(options.model).tokenizer
    pieces = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))])
    words = [piece for piece in pieces if piece.startswith(" ") and piece[1:].isalpha()] or [" a"]

    sample = ["".join(pair) for pair in islice(_pairs(words), _SAMPLED_PAIRS)]
    start = time.perf_counter()
    tokenizer(sample)
    rate = sum(map(len, sample)) / 1e6 / (time.perf_counter() - start)
    print(f"Calling the tokenizer alone, through Transformers: {rate:.1f} MB of text a second.\n")

    print("| Format | MB | Tokens | First run, s | MB/s | Second run, s | Peak MiB | Above idle |")
    print("|---" * 8 + "|", flush=True)
    root = scratch_root(options.scratch_dir)
    root.mkdir(parents=True, exist_ok=True)
    for suffix in options.format:
        for megabytes in options.megabytes:
            scratch = Path(tempfile.mkdtemp(prefix="preparing-", dir=root))
            try:
                data = scratch / f"data.{suffix}"
                _write(data, words, megabytes * 1e6)
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    job = pool.submit(_prepare_twice, options.model, data)
                    tokens, first, second, idle, peak = job.result()
            finally:
                shutil.rmtree(scratch)
            print(
                f"| {suffix} | {megabytes:g} | {tokens:,} | {first:.1f} | {megabytes / first:.1f} "
                f"| {second:.2f} | {peak:.0f} | {peak - idle:.0f} |",
                flush=True,
            )


def _pairs(words: List[str]) -> Iterator[Tuple[str, str]]:
    """Of about 250 characters, with words as unevenly frequent as a language's."""
    random = np.random.RandomState(0)
    while True:
        ranks = (len(words) ** random.random_sample(100_000)).astype(int) - 1
        drawn = iter([words[rank] for rank in ranks.tolist()])
        for prompt, completion in random.randint(5, 50, (1000, 2)).tolist():
            yield "".join(islice(drawn, prompt)) + "?", "".join(islice(drawn, completion)) + "."


def _write(path: Path, words: List[str], size: float) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.writer(file)
        written = table.writerow(["prompt", "completion"]) if path.suffix == ".csv" else 0
        for prompt, completion in _pairs(words):
            if path.suffix == ".csv":
                written += table.writerow([prompt, completion])
            elif path.suffix == ".txt":
                written += file.write(f"{prompt}{completion}\n")
            else:
                written += file.write(
                    json.dumps({"prompt": prompt, "completion": completion}) + "\n"
                )
            if written >= size:
                return


def _prepare_twice(model: str, data: Path) -> Tuple[int, float, float, float, float]:
    """Up to the first batch. The memory is this process's resident size, mapped files included."""
    from modelling import ModelConfig
    from podtune.data.batches import Batches
    from podtune.data.corpus import prepare
    from podtune.data.records import DataOptions
    from podtune.model_files.source import open_model

    source = open_model(model)
    spec = source.token_spec(ModelConfig.from_hf(source.hf_config))

    def run(is_cached: bool) -> Tuple[int, float]:
        start = time.perf_counter()
        corpus = prepare(str(data), DataOptions(), spec, _SEQUENCE_LENGTH, data.parent)
        Batches(corpus, batch_size=4, sequence_length=_SEQUENCE_LENGTH, seed=0).at(1)
        assert corpus.from_cache == is_cached
        return corpus.tokens, time.perf_counter() - start

    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    idle = memory_gib(os.getpid(), "VmRSS")
    (tokens, first), (_, second) = run(is_cached=False), run(is_cached=True)
    return tokens, first, second, idle * 1024, memory_gib(os.getpid(), "VmHWM") * 1024


if __name__ == "__main__":
    main()
