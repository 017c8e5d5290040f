"""Runs the benchmarks, and prints a Markdown table."""

import argparse
import itertools
import os
import statistics
from functools import partial
from typing import Any, Dict

from . import decoding, finetuning
from .harness import Contender, race


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--model", default="EleutherAI/gpt-neo-125m")
    parser.add_argument(
        "--work", nargs="+", choices=["finetune", "decode"], default=["finetune", "decode"]
    )
    parser.add_argument(
        "--precision", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"]
    )
    parser.add_argument("--tp", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", nargs=2, type=int, metavar=("ROWS", "LENGTH"))
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

    print("| Work | Precision | Program | Tokens/s | Speed (range) | Peak GiB | Memory | Result |")
    print("|---" * 8 + "|", flush=True)
    for work, precision in itertools.product(options.work, options.precision):
        module: Any = finetuning if work == "finetune" else decoding
        extent, tokens = (), decoding.NEW_TOKENS
        if work == "finetune":
            extent = options.batch or _default_batch(precision)
            work, tokens = "finetune {} x {}".format(*extent), extent[0] * extent[1]
        arguments = (options.model, precision, *extent)
        contenders: Dict[str, Contender] = {
            "Transformers": partial(module.transformers, *arguments)
        }
        contenders.update(
            {f"podtune, tp {n}": partial(module.ours, *arguments, n) for n in options.tp}
        )
        measurements = race(contenders, options.rounds)
        peer = measurements["Transformers"]
        for name, own in measurements.items():
            # Round by round, since a shared machine's speed drifts.
            ratios = [theirs / ours for theirs, ours in zip(peer.seconds, own.seconds)]
            cells = [
                work,
                precision,
                name,
                f"{tokens / own.median:.1f}",
                f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
                f"{own.peak_gib:.2f}",
                f"{own.peak_gib / peer.peak_gib:.2f}",
                _agreement(own.first_result, peer.first_result),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def _default_batch(precision: str) -> Any:
    from popxl_torch.engine.kernels.matmul import has_native_bfloat16

    # Without bfloat16 instructions, Transformers needs minutes for one step of the full size.
    return (1, 128) if precision == "bfloat16" and not has_native_bfloat16() else (4, 256)


def _agreement(own: Any, peer: Any) -> str:
    if isinstance(own, float):
        return f"loss {own:.4f}"
    same = next((n for n, (a, b) in enumerate(zip(own, peer)) if a != b), len(peer))
    return f"first {same} of {len(peer)} tokens equal"


if __name__ == "__main__":
    main()
