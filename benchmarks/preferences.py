"""DPO on pairs of unequal length, with the reference's part of the work, beside TRL."""

import json
import random
import statistics
from functools import partial
from pathlib import Path
from typing import Callable, Dict, Mapping, NamedTuple

from .harness import Measurement
from .rows import OURS, SMOLLM2, Agreement, Row, Setup, Target, Unavailable, close_losses, ready

_PAIRS_IN_STEP, _STEPS = 4, 3
_WORDS = ["the", "of", "and", "river", "stone", "light", "went", "under", "green", "city"]
_LENGTHS = {"prompt": (20, 80), "chosen": (20, 100), "rejected": (20, 100)}  # In words.


class Work(NamedTuple):
    model: str
    precision: str
    data: Path


def ours(work: Work) -> Callable[[], float]:
    """Each call scores the reference anew, as a run does only in its first epoch."""
    from podtune.commands.finetune import _plan
    from podtune.programs.training import TrainingProgram
    from podtune.settings import FinetuneSettings
    from podtune.training.checkpoints import RunState
    from podtune.training.objectives import objective_of

    flags = {"device": "cpu", "precision": work.precision, "batch_size": _PAIRS_IN_STEP}
    settings = FinetuneSettings(model=work.model, data=work.data, output="-", epochs=1, **flags)
    plan = _plan(settings._for_preferences(), None)
    job, fresh = plan.job, lambda: objective_of(plan, RunState({}, {}, _STEPS))
    sizes = {"micro_batch_size": job.choices.micro_batch_size, "seed": 0, "scores": True}
    sizes.update(sequence_length=plan.batches.row_length, preference=fresh().preference)
    program = job.load(lambda: TrainingProgram(job.config, job.device, plan.optimiser, **sizes))

    def epoch() -> float:
        objective = fresh()
        objective.study(program)
        steps = (objective.step(program, n, plan.schedule.rate(n)) for n in range(1, _STEPS + 1))
        return statistics.mean(result.loss for _, result in steps)

    return epoch


def trl(work: Work, recompute: bool) -> Callable[[], float]:
    from datasets import Dataset
    from transformers import PrinterCallback
    from trl import DPOConfig, DPOTrainer

    options = DPOConfig(
        str(work.data.parent / "trl"),
        use_cpu=True,
        bf16=work.precision == "bfloat16",
        activation_checkpointing=recompute,
        per_device_train_batch_size=_PAIRS_IN_STEP,
        num_train_epochs=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    pairs = Dataset.from_list(json.loads(work.data.read_text()))
    trainer = DPOTrainer(work.model, args=options, train_dataset=pairs)
    trainer.remove_callback(PrinterCallback)
    return lambda: trainer.train().training_loss


def row(setup: Setup) -> Row:
    if setup.device != "cpu":
        raise Unavailable("it runs on a CPU only")
    draw, count = random.Random(0), _PAIRS_IN_STEP * _STEPS

    def text(least: int, most: int) -> str:
        return "".join(f" {word}" for word in draw.choices(_WORDS, k=draw.randint(least, most)))

    pairs = [{part: text(*span) for part, span in _LENGTHS.items()} for _ in range(count)]
    work = Work(setup.pretrained(SMOLLM2), setup.fastest_precision, setup.scratch / "pairs.json")
    work.data.write_text(json.dumps(pairs))
    peers = {"TRL": partial(trl, work, False), "TRL, recomputing": partial(trl, work, True)}
    entries = {name: ready(peer, needs=["trl"]) for name, peer in peers.items()}

    def check(found: Mapping[str, Measurement]) -> Dict[str, Agreement]:
        """Each side shuffles in its own way, so the losses are only alike."""
        return close_losses({name: [own.first_result] for name, own in found.items()}, 0.05)

    return Row(
        f"DPO on SmolLM2-135M, {_STEPS} steps of {_PAIRS_IN_STEP} pairs, {work.precision}",
        {**entries, OURS: ready(partial(ours, work))},
        [Target(name, 1.5, memory=1.0) for name in peers],
        check,
        rounds=3,
    )
