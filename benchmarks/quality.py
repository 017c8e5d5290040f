"""Whether podtune learns as well as Transformers and PEFT do, at the same settings.

    python -m benchmarks.quality --data e2e.csv

The data is a CSV with the columns `mr` and `ref`, such as the E2E NLG Challenge's. All the rows of
some `mr` values are held out. Both sides get the same examples in each step, but tokenise them and
draw their adapters for themselves. Exits with status 1 if a loss differs by more than 2%.
"""

import argparse
import csv
import random
import sys
import tempfile
from pathlib import Path
from typing import Any, Dict, Iterator, List, NamedTuple, Sequence, Tuple

import numpy as np
import torch
import transformers

import podtune
from podtune.data.batches import Batches
from podtune.data.corpus import prepare
from podtune.data.records import DataOptions
from podtune.device import choose_device, scratch_root
from podtune.model_files.source import open_model

PROMPT, COMPLETION = "{mr} =>", " {ref}"
TOLERANCE = 0.02
_IGNORED = -100
_SCORED_TOGETHER = 8

Row = Dict[str, str]


class Example(NamedTuple):
    ids: Tuple[int, ...]
    prompt_length: int


def hold_out(path: str, groups: int, seed: int) -> Tuple[List[Row], List[Row]]:
    with open(path, newline="", encoding="utf-8-sig") as file:
        rows = [{"mr": row["mr"], "ref": row["ref"]} for row in csv.DictReader(file)]
    held = set(random.Random(seed).sample(sorted({row["mr"] for row in rows}), groups))
    return [r for r in rows if r["mr"] not in held], [r for r in rows if r["mr"] in held]


def _write(rows: Sequence[Row], path: Path) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, ["mr", "ref"])
        writer.writeheader()
        writer.writerows(rows)
    return path


def _tokenise(rows: Sequence[Row], tokenizer: Any) -> List[Example]:
    examples = []
    for row in rows:
        prompt, completion = PROMPT.format(**row), COMPLETION.format(**row)
        ids = tokenizer.encode(prompt + completion, add_special_tokens=False)
        given = len(tokenizer.encode(prompt, add_special_tokens=False))
        examples.append(Example((*ids, tokenizer.eos_token_id), given))
    return examples


def _steps(run: podtune.Run, examples: Sequence[Example]) -> Iterator[List[Example]]:
    """Only the order comes from podtune."""
    settings, by_ids = run.settings, {example.ids: example for example in examples}
    source, length = open_model(settings.model), settings.sequence_length
    config = choose_device("cpu", "float32").model_config(source.hf_config, 1)
    options, scratch = DataOptions.from_flags(vars(settings)), scratch_root(settings.scratch_dir)
    corpus = prepare(settings.data, options, source.token_spec(config), length, scratch)
    sizes = {"batch_size": settings.batch_size, "sequence_length": length}
    batches = Batches(corpus, seed=settings.seed, **sizes)
    for step in range(1, run.steps + 1):
        batch = batches.at(step)
        yield [
            by_ids[tuple(tokens[segments == segment].tolist())]
            for tokens, segments in zip(batch.tokens, batch.segments)
            for segment in np.unique(segments[segments > 0])
        ]


def _loss(model: torch.nn.Module, examples: Sequence[Example]) -> Tuple[torch.Tensor, int]:
    """The mean over the completions' tokens, and their number."""
    ids = torch.zeros(len(examples), max(len(each.ids) for each in examples), dtype=torch.long)
    labels, mask = torch.full_like(ids, _IGNORED), torch.zeros_like(ids)
    for row, (tokens, given) in enumerate(examples):
        ids[row, : len(tokens)], mask[row, : len(tokens)] = torch.tensor(tokens), 1
        labels[row, given : len(tokens)] = ids[row, given : len(tokens)]
    loss = model(input_ids=ids, attention_mask=mask, labels=labels, use_cache=False).loss
    return loss, int((labels != _IGNORED).sum())


@torch.no_grad()
def _validate(model: torch.nn.Module, examples: Sequence[Example]) -> float:
    model.eval()
    starts = range(0, len(examples), _SCORED_TOGETHER)
    parts = [_loss(model, examples[at : at + _SCORED_TOGETHER]) for at in starts]
    return sum(float(loss) * count for loss, count in parts) / sum(count for _, count in parts)


def reference(run: podtune.Run, training: List[Row], validation: List[Row]) -> Tuple[float, float]:
    """The validation loss before and after the same run, in a plain loop."""
    settings = run.settings
    torch.manual_seed(settings.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.model).float()
    if settings.lora_rank:
        import peft

        options = {"r": settings.lora_rank, "lora_alpha": settings.lora_alpha}
        options["fan_in_fan_out"] = model.config.model_type == "gpt2"
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", **options))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(trained, settings.learning_rate, weight_decay=0)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimiser, settings.warmup_steps, run.steps
    )
    held_out = _tokenise(validation, tokenizer)
    before = _validate(model, held_out)
    model.train(settings.dropout is None)
    for examples in _steps(run, _tokenise(training, tokenizer)):
        _loss(model, examples)[0].backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.max_grad_norm)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    return before, _validate(model, held_out)


def compare(options: argparse.Namespace, folder: Path) -> Iterator[Tuple[str, List[float]]]:
    """For each method, podtune's losses before and after, and then the reference's."""
    training, validation = hold_out(options.data, options.held_out, options.seed)
    shared = ("model", "steps", "batch_size", "sequence_length", "tp", "precision", "seed")
    settings = {
        **{name: getattr(options, name) for name in shared},
        "data": _write(training, folder / "training.csv"),
        "eval_data": _write(validation, folder / "validation.csv"),
        "prompt_format": PROMPT,
        "completion_format": COMPLETION,
        "eval_every": options.steps,
        "warmup_steps": options.steps // 10,
        "dropout": None if options.dropout else 0,
        "scratch_dir": folder / "scratch",
        "device": "cpu",
    }
    methods = {
        "Full": {"learning_rate": options.learning_rate},
        "LoRA": {"learning_rate": options.lora_learning_rate, "lora_rank": options.lora_rank},
    }
    for name, own in methods.items():
        run = podtune.finetune(output=folder / name, **settings, **own)
        yield name, [run.initial_eval_loss, run.eval_loss, *reference(run, training, validation)]


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", required=True)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--held_out", type=int, default=12, help="values of mr")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--batch_size", type=int, default=2)
    parser.add_argument("--sequence_length", type=int, default=256, help="must fit every example")
    parser.add_argument("--learning_rate", type=float, default=1e-4)
    parser.add_argument("--lora_learning_rate", type=float, default=1e-3)
    parser.add_argument("--lora_rank", type=int, default=8)
    parser.add_argument("--dropout", action="store_true", help="keep the model's own")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--precision", default="float32", help="only podtune's")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        results = dict(compare(options, Path(folder)))

    print(" ".join(f"--{name} {value}" for name, value in vars(options).items()), end="\n\n")
    print("| Method | podtune before | after | Reference before | after | Ratio after |")
    print("|---|---|---|---|---|---|")
    ratios = {name: losses[1] / losses[3] for name, losses in results.items()}
    for name, losses in results.items():
        print(f"| {name} | {' | '.join(f'{x:.4f}' for x in [*losses, ratios[name]])} |")
    return int(not all(abs(ratio - 1) <= TOLERANCE for ratio in ratios.values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
