"""Fine-tunes a random GPT-Neo at tp 2 on two processes, with and without sequence parallelism.

Prints a Markdown table. The programs take their steps in turn, since a machine's speed drifts.
"""

import argparse
import gc
import os
import statistics
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Tuple

import numpy as np
import torch
import torch.distributed as dist

from modelling import initial_tensors
from podtune.data.batches import Batch
from podtune.device import Device
from podtune.programs.training import AdamW, TrainingProgram
from popxl_torch.engine.backends.cpu.allocator import release_freed_memory

from .harness import memory_gib

PROCESSES, VOCABULARY = 2, 2048


class Variant(NamedTuple):
    recompute: bool
    sequence_parallel: bool = False
    fused: bool = False


VARIANTS = {
    "off": Variant(False),
    "unfused": Variant(False, True),
    "fused": Variant(False, True, True),
    "off, with recomputation": Variant(True),
    "fused, with recomputation": Variant(True, True, True),
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.sequence_parallel", description=__doc__
    )
    parser.add_argument("--layers", type=int, default=6)
    parser.add_argument("--hidden", type=int, default=512, help="a multiple of 128")
    parser.add_argument("--batch", nargs=2, type=int, default=[2, 512], metavar=("ROWS", "LENGTH"))
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (options, f"file://{folder}/store"), PROCESSES)


def _work(rank: int, options: argparse.Namespace, store: str) -> None:
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // PROCESSES, 1))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=PROCESSES)
    rows, length = options.batch
    tokens, labels = np.random.default_rng(0).integers(VOCABULARY, size=(2, rows, length))
    batch = Batch(tokens, labels, np.tile(np.arange(length), (rows, 1)), np.ones_like(tokens))
    with ExitStack() as stack:  # loads the kernels
        _program(options, VARIANTS["fused"], stack).step(batch, 1, 1e-4)
    with ExitStack() as stack:
        cells, seconds = _measure(options, batch, stack)
    if rank == 0:
        _print_table(cells, seconds)
    dist.destroy_process_group()


def _measure(
    options: argparse.Namespace, batch: Batch, stack: ExitStack
) -> Tuple[Dict[str, str], Dict[str, List[float]]]:
    programs, cells = {}, {}
    for name, variant in VARIANTS.items():
        gc.collect()
        release_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
        idle = memory_gib(os.getpid(), "VmRSS")
        programs[name] = _program(options, variant, stack)
        result = programs[name].step(batch, 1, 1e-4)
        peak = (memory_gib(os.getpid(), "VmHWM") - idle) * 1024
        saved = _saved_mib(programs[name])
        cells[name] = f"{saved:.1f} | {peak:.0f} | {result[0]:.5f} | {result[1]:.5f}"
    seconds: Dict[str, List[float]] = {name: [] for name in VARIANTS}
    for step in range(2, options.rounds + 2):
        for name, program in programs.items():
            dist.barrier()
            start = time.perf_counter()
            program.step(batch, step, 1e-4)
            seconds[name].append(time.perf_counter() - start)
    return cells, seconds


def _program(options: argparse.Namespace, variant: Variant, stack: ExitStack) -> TrainingProgram:
    rows, length = options.batch
    settings = {
        "model_type": "gpt_neo",
        "vocab_size": VOCABULARY,
        "hidden_size": options.hidden,
        "num_heads": options.hidden // 64,
        "num_layers": options.layers,
        "attention_types": [[["global"], options.layers]],
        "max_position_embeddings": length,
    }
    device = Device("cpu", options.precision)
    config = device.model_config(settings, PROCESSES, dropout=0.0)
    execution = replace(
        config.execution,
        sequence_parallel=variant.sequence_parallel,
        fuse_sequence_parallel=variant.fused,
    )
    config = replace(config, execution=execution)
    sizes: Dict[str, Any] = {"micro_batch_size": rows, "sequence_length": length}
    program = TrainingProgram(config, device, AdamW(), seed=0, recompute=variant.recompute, **sizes)
    stack.enter_context(program).load(initial_tensors(config, 0))
    return program


def _saved_mib(program: Any) -> float:
    """What this process holds in the remote buffers, other than weights, moments and gradients."""
    session = program._session
    weights = {variable._core.buffer for variable in session.ir._variables}
    weights.update(buffer._core for buffer in program._optimiser.gradients._buffers.values())
    storages = {
        t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()
        for (buffer, _), slots in session._executable._resources.items()
        if buffer not in weights
        for t in getattr(slots, "_held", {}).values()
    }
    return sum(storages.values()) / 2**20


def _print_table(cells: Dict[str, str], seconds: Dict[str, List[float]]) -> None:
    print(
        "| Sequence parallelism | Saved activations, MiB | Peak MiB | Loss | Gradient norm "
        "| Seconds a step | Time (range) |"
    )
    print("|---" * 7 + "|")
    for name, own in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(own, seconds["off"])]
        print(
            f"| {name} | {cells[name]} | {statistics.median(own):.3f} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
        )


if __name__ == "__main__":
    main()
