"""`podtune plan` beside the memory that jobs really take: python -m benchmarks.memory [JOB ...]

Each job has a process to itself. This one imports no PyTorch, so that it takes next to nothing.
"""

import io
import json
import math
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable, Dict, List, NamedTuple, Tuple

from .harness import memory_gib
from .loading import GPTJ_6B

TOLERANCE = 0.2
MOST_ANONYMOUS_GIB = 6
MOST_LORA_GIB = 18
MOST_QLORA_GIB = 8
_NEO = {"model": "EleutherAI/gpt-neo-125m", "device": "cpu", "offload": "none"}
_SMOL = {**_NEO, "model": "HuggingFaceTB/SmolLM2-360M", "precision": "float32"}
_WIDE = {"model_type": "gptj", "n_layer": 4, "n_embd": 4096, "n_head": 16, "vocab_size": 50400}
_WIDE_TOKENS = 48
_RANDOM_VALUES = 1_000_003
_WORDS = ["the", "of", "and", "river", "stone", "light", "went", "under", "green", "city"]

Flags = Dict[str, Any]


class Result(NamedTuple):
    planned: float
    measured: float
    passed: bool


def finetune(folder: Path, **flags: Any) -> Result:
    """The whole command, from loading to the saved model. Texts fill their rows."""
    extra = {"data": _data(folder), "output": folder / "run", "steps": 2}
    return _compared(_planned(flags), _peak(_command, "finetune", {**flags, **extra}))


def evaluate(folder: Path, **flags: Any) -> Result:
    planned = _planned({**flags, "job": "evaluate"})
    return _compared(planned, _peak(_command, "evaluate", {**flags, "data": _data(folder)}))


def generate(folder: Path, prompt_tokens: int, new_tokens: int, **flags: Any) -> Result:
    """The prompts differ, since equal ones would share their pages of the cache."""
    texts = [_text(prompt_tokens, seed) for seed in range(flags["batch_size"])]
    extra = {"prompts": _write(folder / "prompts.txt", texts)}
    extra.update(dict.fromkeys(["min_new_tokens", "max_new_tokens"], new_tokens))
    planned = _planned({**flags, "job": "generate", "sequence_length": prompt_tokens + new_tokens})
    return _compared(planned, _peak(_command, "generate", {**flags, **extra}))


def offload(folder: Path) -> Result:
    """Mapped files count as resident while nothing else wants the memory, so they are left out."""
    flags = {"precision": "float32", "offload": "disk", "lora_rank": 0}
    planned, measured = _random_model(folder, _WIDE, flags, "RssAnon")
    return Result(planned, measured, measured < MOST_ANONYMOUS_GIB)


def lora(folder: Path, hf_config: Flags = GPTJ_6B) -> Result:
    flags = {"precision": "bfloat16", "offload": "none", "lora_rank": 8}
    planned, measured = _random_model(folder, hf_config, flags, "VmHWM")
    return Result(planned, measured, measured < MOST_LORA_GIB)


def qlora(folder: Path) -> Result:
    flags = {"precision": "bfloat16", "offload": "none", "lora_rank": 8, "quantize": "int4"}
    flags.update(sequence_length=512, recompute=False)
    planned, measured = _random_model(folder, GPTJ_6B, flags, "VmHWM")
    return Result(
        planned, measured, measured < MOST_QLORA_GIB and _compared(planned, measured).passed
    )


JOBS: Dict[str, Callable[[Path], Result]] = {
    "float32": lambda folder: finetune(
        folder, **_NEO, precision="float32", recompute=False, batch_size=2, sequence_length=512
    ),
    "split": lambda folder: finetune(
        folder,
        **_NEO,
        precision="bfloat16",
        recompute=True,
        tp=2,
        dp=2,
        batch_size=2,
        sequence_length=256,
    ),
    "generate": lambda folder: generate(folder, 120, 16, **_NEO, precision="float32", batch_size=8),
    "offload": offload,
    "lora": lambda folder: finetune(
        folder, **_NEO, precision="float32", lora_rank=8, batch_size=2, sequence_length=512
    ),
    "lora-6b": lora,
    "qlora-6b": qlora,
    "llama": lambda folder: finetune(
        folder, **_SMOL, recompute=False, batch_size=1, sequence_length=512
    ),
    "llama-lora": lambda folder: finetune(
        folder, **_SMOL, lora_rank=8, recompute=False, batch_size=1, sequence_length=512
    ),
    "llama-evaluate": lambda folder: evaluate(folder, **_SMOL, sequence_length=2048),
    "llama-generate": lambda folder: generate(folder, 496, 16, **_SMOL, batch_size=8),
}


def _random_model(folder: Path, hf_config: Flags, flags: Flags, field: str) -> Tuple[float, float]:
    shape = _write(folder / "config.json", [json.dumps(hf_config)])
    flags = {"batch_size": 1, "sequence_length": _WIDE_TOKENS, "quantize": "none", **flags}
    planned = _planned({**_NEO, **flags, "shape": shape})
    return planned, _peak(_train_random_model, hf_config, flags, field=field)


def _train_random_model(hf_config: Flags, flags: Flags) -> None:
    """Two steps, with no checkpoint to read or write."""
    import numpy as np
    import torch

    from modelling import LoRA, checkpoint_shapes, initial_tensors
    from podtune.data.batches import Batch
    from podtune.device import choose_device
    from podtune.programs.training import AdamW, TrainingProgram

    device = choose_device("cpu", flags["precision"]).with_offload(flags["offload"], None)
    rank, length = flags["lora_rank"], flags["sequence_length"]
    config = device.model_config(hf_config, tp=1, quantize=flags["quantize"])
    config = replace(config, lora=LoRA(rank, 2 * rank)) if rank else config
    shapes = checkpoint_shapes(config)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=(1, length + 1))
    positions = np.arange(length)[None]
    batch = Batch(tokens[:, :-1], tokens[:, 1:], positions, np.ones_like(positions))
    torch.manual_seed(0)

    def random_tensor(name: str) -> torch.Tensor:
        """Drawing billions of values is slow, so a block of them repeats."""
        is_gain, count = len(shapes[name]) == 1 and name.endswith("weight"), math.prod(shapes[name])
        block = torch.empty(min(count, _RANDOM_VALUES)).uniform_(is_gain - 0.02, is_gain + 0.02)
        return block.repeat(math.ceil(count / len(block)))[:count].view(shapes[name])

    with TrainingProgram(
        config, device, AdamW(), micro_batch_size=1, sequence_length=length, seed=0
    ) as program:
        program.load(random_tensor, kind="frozen")
        program.load(initial_tensors(config, 0) if rank else random_tensor)
        losses = [program.step(batch, number, 2e-4 if rank else 1e-5).loss for number in (1, 2)]
    print(f"Losses: {losses[0]:.3f}, then {losses[1]:.3f}", file=sys.stderr)
    if not losses[1] < losses[0]:
        sys.exit("The loss did not fall.")


def _command(name: str, flags: Flags) -> None:
    from podtune.cli import main

    with redirect_stdout(io.StringIO()):
        sys.exit(main([name, *_words(flags)]))


def _peak(function: Callable[..., None], *arguments: Any, field: str = "VmHWM") -> float:
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    peak = 0.0
    while process.is_alive():
        with suppress(OSError, StopIteration):  # It has just ended.
            peak = max(peak, memory_gib(process.pid or 0, field))
        time.sleep(0.01)
    if process.exitcode:
        sys.exit(f"The job ended with status {process.exitcode}.")
    return peak


def _planned(flags: Flags) -> float:
    command = [sys.executable, "-m", "podtune", "plan", "--json", *_words(flags)]
    plan = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return plan["needs"]["host"]["bytes"] / 2**30


def _compared(planned: float, measured: float) -> Result:
    return Result(planned, measured, abs(planned / measured - 1) <= TOLERANCE)


def _words(flags: Flags) -> List[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


def _data(folder: Path) -> Path:
    return _write(folder / "data.jsonl", [json.dumps({"text": _text(4096)})])


def _text(tokens: int, seed: int = 0) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=tokens))


def _write(path: Path, lines: List[str]) -> Path:
    path.write_text("\n".join(lines) + "\n")
    return path


def main(names: List[str]) -> None:
    if not set(names) <= set(JOBS):
        sys.exit(f"Choose jobs from: {', '.join(JOBS)}.")
    results = {}
    for name in names or JOBS:
        with tempfile.TemporaryDirectory() as folder:
            results[name] = JOBS[name](Path(folder))
    print("| Job | Plan, GiB | Measured, GiB | Difference |\n|---|---|---|---|")
    for name, (planned, measured, _) in results.items():
        print(f"| {name} | {planned:.2f} | {measured:.2f} | {planned / measured - 1:+.0%} |")
    failed = [name for name, result in results.items() if not result.passed]
    if failed:
        sys.exit(f"Out of bounds: {', '.join(failed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
