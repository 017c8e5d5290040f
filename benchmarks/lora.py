"""One LoRA step, with AdamW and clipping, beside PEFT: python -m benchmarks.lora"""

import argparse
import itertools
import os
import statistics
from functools import partial
from typing import Callable, List, NamedTuple, Tuple

import numpy as np

from .harness import race

LEARNING_RATE = 2e-4
_IGNORED = -100

#: Its tokens, and how many of them are the prompt.
Example = Tuple[np.ndarray, int]


class Work(NamedTuple):
    model: str
    precision: str
    rank: int
    rows: List[List[Example]]  # What each packed row holds. They are all full.


def full_rows(count: int, length: int, words: int = 50000) -> List[List[Example]]:
    """One example a row, supervised throughout, so that PEFT has nothing to pad."""
    return [[(row, 1)] for row in np.random.default_rng(0).integers(words, size=(count, length))]


def unequal_examples(count: int, length: int) -> List[List[Example]]:
    """Three a row, each of 19% to 50% of it. The first half of each is its prompt."""
    generator, rows = np.random.default_rng(1), []
    for [(tokens, _)] in full_rows(count, length):
        sizes = generator.integers(length * 3 // 16 + 1, length * 6 // 16 + 1, size=2)
        sizes[1] = max(sizes[1], length // 2 - sizes[0])
        rows.append([(part, len(part) // 2) for part in np.split(tokens, sizes.cumsum())])
    return rows


def ours(work: Work, tp: int, quantize: str = "none") -> Callable[[], float]:
    from dataclasses import replace

    from modelling import LoRA, initial_tensors
    from podtune.data.batches import Batch
    from podtune.device import choose_device
    from podtune.model_files.source import open_model
    from podtune.programs.training import AdamW, TrainingProgram

    def fields(number: int, tokens: np.ndarray, prompt: int) -> np.ndarray:
        labels = np.append(tokens[1:], -1)
        labels[: prompt - 1] = -1
        return np.stack([tokens, labels, np.arange(len(tokens)), np.full(len(tokens), number)])

    rows = [np.hstack([fields(n, *each) for n, each in enumerate(row, 1)]) for row in work.rows]
    batch = Batch(*np.stack(rows, axis=1))
    count, length = batch.tokens.shape
    device, source = choose_device("cpu", work.precision), open_model(work.model)
    config = device.model_config(source.hf_config, tp, dropout=0.0, quantize=quantize)
    config = replace(config, lora=LoRA(work.rank, 2 * work.rank))
    program = TrainingProgram(
        config, device, AdamW(), micro_batch_size=count, sequence_length=length, seed=0
    ).__enter__()
    with source.base_weights(config).reading("Loading weights") as read:
        program.load(read, kind="frozen")
    program.load(initial_tensors(config, 0), kind="weights")
    return lambda: program.step(batch, 1, LEARNING_RATE).loss


def peft(work: Work, compiled: bool = False) -> Callable[[], float]:
    """The frozen model is held in the precision itself, and padded only to the longest example."""
    import torch
    from peft import LoraConfig, get_peft_model
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(work.model, dtype=getattr(torch, work.precision))
    options = LoraConfig(r=work.rank, lora_alpha=2 * work.rank, target_modules="all-linear")
    network = get_peft_model(base, options).eval()
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=0, fused=True)
    examples = list(itertools.chain(*work.rows))
    labels = pad_sequence([torch.tensor(tokens) for tokens, _ in examples], True, _IGNORED)
    tokens = labels.clamp(min=0)  # Padding on the right needs no attention mask.
    for row, (_, prompt) in zip(labels, examples):
        row[:prompt] = _IGNORED
    forward = torch.compile(network) if compiled else network

    def step() -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=work.precision == "bfloat16"):
            loss = forward(tokens, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.item()

    return step


DATA = {"full": full_rows, "unequal": unequal_examples}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lora", description=__doc__)
    precisions = ["float32", "bfloat16"]
    parser.add_argument("--model", default="EleutherAI/gpt-neo-125m")
    parser.add_argument("--data", nargs="+", choices=list(DATA), default=list(DATA))
    parser.add_argument("--precision", nargs="+", choices=precisions, default=precisions)
    parser.add_argument("--rank", type=int, default=8)
    parser.add_argument("--tp", nargs="+", type=int, default=[1])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batch", nargs=2, type=int, default=[4, 256], metavar=("ROWS", "LENGTH"))
    parser.add_argument("--compile", action="store_true", help="Also time PEFT in torch.compile.")
    options = parser.parse_args()
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")

    print("| Examples | Precision | Program | Tokens/s | Speed (range) | Peak GiB | First loss |")
    print("|---" * 7 + "|", flush=True)
    for data, precision in itertools.product(options.data, options.precision):
        work = Work(options.model, precision, options.rank, DATA[data](*options.batch))
        contenders = {"PEFT": partial(peft, work)}
        contenders.update({"PEFT, compiled": partial(peft, work, True)} if options.compile else {})
        contenders.update({f"podtune, tp {tp}": partial(ours, work, tp) for tp in options.tp})
        found = race(contenders, options.rounds)
        for name, own in found.items():
            ratios = np.divide(found["PEFT"].seconds, own.seconds)
            print(
                f"| {data} | {precision} | {name} | {np.prod(options.batch) / own.median:.1f} "
                f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
                f"| {own.peak_gib:.2f} | {own.first_result:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
