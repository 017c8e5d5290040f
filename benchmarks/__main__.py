"""Runs podtune beside its peers, and prints a Markdown table. OMP_NUM_THREADS sets the threads."""

import argparse
import json
import os
import sys
import tempfile
import traceback
from contextlib import ExitStack, redirect_stdout
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Callable, Dict

from . import batching, commands, decoding, drafting, finetuning, preferences, report
from .harness import race
from .rows import OURS, Row, Setup, Unavailable

ROWS: Dict[str, Callable[[Setup], Row]] = {
    "finetune-float32": partial(finetuning.small, precision="float32"),
    "finetune-bfloat16": partial(finetuning.small, precision="bfloat16"),
    "finetune-llama-float32": partial(finetuning.llama, precision="float32"),
    "finetune-llama-bfloat16": partial(finetuning.llama, precision="bfloat16"),
    "finetune-wide": finetuning.wide,
    "finetune-busy": finetuning.busy,
    "lora": finetuning.adapter,
    "qlora": finetuning.quantized_adapter,
    "dpo": preferences.row,
    "epoch": commands.epoch,
    **{
        f"{work}-{precision}": partial(decoding.wide, precision=precision, work=work)
        for work in decoding.WORKS
        for precision in ("bfloat16", "int8", "int4")
    },
    **{f"{work}-360m": partial(decoding.larger_llama, work=work) for work in decoding.WORKS},
    "decode-gpt2": decoding.gpt2,
    "decode-llama-float32": partial(decoding.llama, precision="float32"),
    "decode-llama-bfloat16": partial(decoding.llama, precision="bfloat16"),
    "draft-copying": partial(drafting.row, task="copying"),
    "draft-inventing": partial(drafting.row, task="inventing"),
    "prompts": batching.row,
    "first-token": commands.first_token,
}


def main() -> None:
    options = _parse()
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        setup = _setup(options, stack)
        print(report.HEADER, flush=True)
        failed = [name for name in options.rows or ROWS if not _run(name, setup, options)]
    if failed:
        sys.exit(f"These failed, or gave different results: {', '.join(failed)}.")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, batch = parser.add_argument, {"nargs": 2, "type": _count, "metavar": ("ROWS", "LENGTH")}
    add("rows", nargs="*", metavar="ROW", help=f"Default: all of {', '.join(ROWS)}.")
    add("--without", nargs="+", default=[], metavar="WORD", help="Omit programs with this name.")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="cuda has not been tried.")
    add("--rounds", type=_count, help="Timed calls after the warm-up. Default: 1 to 5, by row.")
    add("--batch", **batch, help="For GPT-Neo. Default: 4 256.")
    add("--bfloat16_batch", **batch, help="Default: --batch, or 1 16 if bfloat16 is emulated.")
    add("--wide_batch", **batch, help="Default: 2 256.")
    add("--new_tokens", type=_count, help="To decode at batch 1. Default: 32.")
    add("--prompts", type=_count, help="Default: 64.")
    add("--slots", type=_count, default=16, help="podtune's batch size for those prompts.")
    add("--data", help="For the epoch: a CSV file with the columns mr and ref, such as E2E's.")
    add("--fraction", type=float, default=1.0, help="The share of --data to train on.")
    add("--scratch_dir", type=Path, help="Keep generated models here (12 GiB), and reuse them.")
    add("--results", type=Path, default=report.RESULTS, help="Gets a line of JSON for each row.")
    add("--tiny", action="store_true", help="Only check that it all runs, on tiny random models.")
    options = parser.parse_args()
    for name in set(options.rows) - set(ROWS):
        parser.error(f"There is no row {name}. Choose from {', '.join(ROWS)}.")
    if not 0 < options.fraction <= 1:
        parser.error("--fraction must be above 0, and at most 1.")
    if options.data and not os.path.isfile(options.data):
        parser.error(f"--data {options.data} is not a file.")
    return options


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError(f"give a whole number above 0, not {text}")
    return int(text)


def _setup(options: argparse.Namespace, stack: ExitStack) -> Setup:
    import torch

    from podtune import InputError
    from podtune.device import choose_device, scratch_root

    try:
        has_bfloat16 = choose_device(options.device, "auto").precision == "bfloat16"
    except InputError as error:
        sys.exit(str(error))
    scratch = scratch_root(options.scratch_dir).resolve()
    scratch.mkdir(parents=True, exist_ok=True)
    if not options.scratch_dir:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory("", "bench-", scratch)))
    batch = options.batch or ((2, 256) if options.tiny else (4, 256))
    defaults = {
        "threads": torch.get_num_threads(),
        "has_bfloat16": has_bfloat16,
        "scratch": scratch,
        "batch": batch,
        # Without bfloat16 instructions, Transformers needs minutes for a step of the full size.
        "bfloat16_batch": batch if has_bfloat16 else (1, 16),
        "wide_batch": (2, 256),
        "new_tokens": 8 if options.tiny else 32,
        "prompts": 4 if options.tiny else 64,
    }
    given = {name: value for name, value in vars(options).items() if value is not None}
    return Setup(**{f.name: given.get(f.name, defaults.get(f.name)) for f in fields(Setup)})


def _run(name: str, setup: Setup, options: argparse.Namespace) -> bool:
    """Whether the row was sound. One that fails does not stop the others."""
    try:
        with redirect_stdout(sys.stderr):
            record = _measure(ROWS[name](setup), options)
    except Unavailable as reason:
        print(f"Skipped {name}: {reason}.", file=sys.stderr)
        return True
    except Exception:
        traceback.print_exc()
        return False
    record.update(version=1, row=name, device=setup.device, threads=setup.threads, tiny=setup.tiny)
    record["title"] += " (tiny stand-in)" * setup.tiny
    print(*report.lines_of(record), sep="\n", flush=True)
    with options.results.open("a") as file:
        print(json.dumps(record), file=file)
    # The table marks a peer whose own rounding leads it astray, but that is no fault of the row.
    agree = all(own["agrees"] for name, own in record["programs"].items() if name.startswith(OURS))
    return agree and "failed" not in record["absent"].values()


def _measure(row: Row, options: argparse.Namespace) -> report.Record:
    contenders, absent = {}, {}
    for name, entry in row.entries.items():
        missing = [module for module in entry.needs if not find_spec(module)]
        if name != OURS and any(word.lower() in name.lower() for word in options.without):
            absent[name] = "left out"
        elif missing:
            absent[name] = f"missing: needs {' and '.join(missing)}, from the bench extra"
        else:
            contenders[name] = entry.prepare()
    if row.limit:  # The machine's speed drifts, so the better of a look before and one after.
        measure, before = row.limit, row.limit()
        row = row._replace(limit=lambda: max(before, measure()))
    found = race(contenders, options.rounds or row.rounds, may_fail=set(contenders) - {OURS})
    absent.update({name: "failed" for name in contenders if name not in found})
    return report.record_of(row, found, absent)


if __name__ == "__main__":
    main()
